"""Plans: the short way for a call that is like an earlier one.

Checking a small call, choosing its backend and finding its config take several times as long as its launch. All three
follow from the layout of each tensor, the other arguments, and a few settings. So a call that keeps coming back is
recorded, and becomes a *plan*: a function that makes sure that those are the same, and then allocates and launches.
"""

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Parameter

from tilegym._torch_internals import is_traced, is_transformed
from tilegym.backend.implementation import Args, Options
from tilegym.backend.launching import state
from tilegym.backend.plan_source import MISSED, Plan
from tilegym.backend.recorder import Recorder
from tilegym.backend.recording import recorded_by, thread
from tilegym.backend.selector import get_current_backend
from tilegym.backend.tracing import F
from tilegym.logger import get_logger

RECORDED_CALL = 4  # of those that are alike. Recording costs as much as several calls, so a rare one is not worth it
_MAX_ENTRIES = 512  # of a table; every new length makes one
_MAX_PLANS_OF_A_SIZE = 16
_VALUES = frozenset((type(None), bool, int, float, str, torch.Size, torch.dtype))
_SETTINGS: tuple[Callable[[], object], ...] = (
    get_current_backend,
    torch.is_grad_enabled,
    functools.partial(getattr, state, "is_chained"),
)

_tables: list[dict[Any, Any]] = []
_times_forgotten = 0


def planned(function: F, at_once: bool = False) -> F:
    """Give a function plans. What it reads beyond its arguments must be `guarded`, or `forget_plans` on a change."""
    plans: dict[int, tuple[Plan, ...]] = {}  # by the tensors' total size, which is quick to find and seldom shared
    counts: dict[Hashable, int] = {}  # of the calls that found no plan
    _tables.extend((plans, counts))

    def call(*args: Any, **kwargs: Any) -> Any:
        if is_traced() or thread.skips_plans or is_transformed():
            return function(*args, **kwargs)
        size = 0
        for x in args:
            if type(x) is Tensor or type(x) is Parameter:
                size += x.numel()
        for plan in plans.get(size, ()):
            if (result := plan(args, kwargs)) is not MISSED:
                return result
        if not _is_due(counts, args, kwargs, 1 if at_once else RECORDED_CALL):
            return function(*args, **kwargs)
        return _record(function, args, kwargs, plans, size)

    # torch.compile counts recompiles by code object, and profilers name one.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return cast(F, functools.wraps(function)(call))


def planned_at_once(function: F) -> F:
    """For a function that each layer of a model calls alike, so that even a first call is known to come back."""
    return planned(function, at_once=True)


def forget_plans() -> None:
    global _times_forgotten
    _times_forgotten += 1
    for table in _tables:
        table.clear()


def _is_due(counts: dict[Hashable, int], args: Args, kwargs: Options, recorded_call: int) -> bool:
    """Count a call. Like ones may still miss its plan, or get none, so recording is tried at doubling intervals."""
    parts = [*[setting() for setting in _SETTINGS], *kwargs]
    if not _describe((*args, *kwargs.values()), parts):
        return False
    if len(counts) >= _MAX_ENTRIES:
        counts.clear()
    key = tuple(parts)
    counts[key] = count = counts.get(key, 0) + 1
    return count % recorded_call == 0 and (count // recorded_call).bit_count() == 1


def _describe(values: Iterable[Any], parts: list[Any]) -> bool:
    """Add the values to `parts`. False if a plan could not check one of them."""
    for x in values:
        kind = type(x)
        if kind is Tensor or kind is Parameter:
            if x.layout is not torch.strided or x.is_nested:
                return False
            parts += x.shape, x.stride(), x.dtype, x.device, x.requires_grad
        elif kind in _VALUES:
            parts.append(x)
        elif not ((kind is tuple or kind is list or hasattr(kind, "_fields")) and _describe(x, parts)):
            return False
    return True


def _record(
    function: Callable[..., Any], args: Args, kwargs: Options, plans: dict[int, tuple[Plan, ...]], size: int
) -> Any:
    times_forgotten, recorder = _times_forgotten, Recorder(args, kwargs)
    for setting in _SETTINGS:
        recorder.add_condition(setting, (), setting())
    with recorded_by(recorder):
        result = function(*args, **kwargs)
    if (plan := recorder.finish(result)) is None:
        get_logger().debug("%s: this call gets no plan: %s", function.__name__, recorder.problem)
        return result
    if len(plans) >= _MAX_ENTRIES:
        plans.clear()
    plans[size] = (plan, *plans.get(size, ()))[:_MAX_PLANS_OF_A_SIZE]
    if times_forgotten != _times_forgotten:  # during the call, or by another thread just now
        plans.clear()
    return result
