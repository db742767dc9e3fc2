"""Autograd for the kernel backends, which PyTorch cannot differentiate itself.

An op's `Training` is written once, for all of them. It calls `TrainingOp`s: internal ops such as a forward that also
returns statistics, or a backward. A backend trains an op if it has a launcher for each of those.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tilegym._torch_internals import is_any_autocast_enabled, is_batched
from tilegym.backend.failures import failed, give_up_on
from tilegym.backend.implementation import PLAIN_TENSORS, REFERENCE, Args, Declines, Options
from tilegym.backend.plans import planned
from tilegym.backend.recording import active_recorder
from tilegym.backend.selector import is_backend_available
from tilegym.backend.tracing import F, define_library_training_op, is_traced

NO_BACKWARD = "the call needs gradients, and this kernel has no backward"

_STAND_INS = ("cutile", "triton", REFERENCE)


class Choice(NamedTuple):
    """The backend that serves a call, and whether "auto" picked it."""

    backend: str
    is_auto: bool


class TrainingOp:
    def __init__(self, name: str) -> None:
        self.name = name  # under which a failure to compile is noted
        self.launchers: dict[str, Callable[..., Any]] = {}
        self.library_call: Callable[..., Any] | None = None
        self.is_portable: Callable[[Args], bool] = lambda args: True  # whether both tile languages take that call
        self._run_planned = planned(self._run_on)

    def __call__(self, choice: Choice, *args: Any) -> Any:
        if is_traced():
            assert self.library_call is not None
            return self.library_call(*choice, *args)
        return self.run(*choice, *args)

    def run(self, backend: str, is_auto: bool, *args: Any) -> Any:
        """Under "auto", another backend stands in for a kernel that does not compile."""
        if not (is_auto and (self.name, backend) in failed and self.next_backend() and self.is_portable(args)):
            try:
                return self._run_planned(backend, *args)
            except Exception as error:
                may_move = is_auto and self.is_portable(args)
                if not (may_move and give_up_on(self.name, backend, error) and self.next_backend()):
                    raise
        return self.run(self.next_backend(), is_auto, *args)

    def _run_on(self, backend: str, *args: Any) -> Any:
        return self.launchers[backend](*args)

    def next_backend(self) -> str:
        """A backend whose kernel for this op has not failed, if there is one."""
        others = (other for other in _STAND_INS if other in self.launchers and (self.name, other) not in failed)
        return next((other for other in others if is_backend_available(other)), "")


@functools.cache
def get_training_op(name: str) -> TrainingOp:
    return TrainingOp(name)


def training_op(schema: str) -> Callable[[Callable[..., Any]], TrainingOp]:
    """Declare one by its `torch.library` schema. The decorated function names it, and allocates its results."""

    def decorate(results: Callable[..., Any]) -> TrainingOp:
        declared = get_training_op(results.__name__)
        declared.library_call = define_library_training_op(results.__name__, schema, results, declared.run)
        return declared

    return decorate


@dataclass(frozen=True)
class Training:
    call: Callable[..., Any]  # takes a `Choice`, then the op's arguments
    ops: tuple[TrainingOp, ...]
    declines: Declines | None = None  # for an argument that has no gradient here

    def has_kernels_on(self, backend: str) -> bool:
        for needed in self.ops:  # noqa: SIM110 (a generator would slow every call that trains)
            if backend not in needed.launchers:
                return False
        return True

    def refusal(self, backend: str, args: Args, options: Options) -> str | None:
        if not self.has_kernels_on(backend):
            return NO_BACKWARD
        return None if self.declines is None else self.declines(*args, **options)


class KernelFunction(torch.autograd.Function):
    """An `autograd.Function` whose forward pass can be part of a plan. Its first argument is no tensor."""

    @classmethod
    def apply(cls, *args: Any) -> Any:
        recorder = active_recorder()
        return super().apply(*args) if recorder is None else recorder.apply(cls, args)


def first_order(backward: F) -> F:
    """Refuse `create_graph=True`. torch's `once_differentiable` can let it pass, and drop the second-order terms."""

    @functools.wraps(backward)
    def checked(ctx: Any, *gradients: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "tilegym's kernels have no second derivative; "
                'for create_graph=True, run both passes within `with tilegym.use_backend("pytorch"):`'
            )
        if torch.compiler.is_compiling() or not is_any_autocast_enabled():
            return backward(ctx, *map(_plain, gradients))
        # Called within autocast, its products would leave the dtype that the forward pass had.
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            return backward(ctx, *map(_plain, gradients))

    return checked  # type: ignore[return-value]


def _plain(gradient: Any) -> Any:
    """A kernel needs memory of its own. Tensor parallelism sends gradients that are still on their way."""
    if gradient is None or (type(gradient) in PLAIN_TENSORS and not is_batched(gradient)):
        return gradient
    if hasattr(gradient, "wait"):
        return gradient.wait()
    raise TypeError('a kernel cannot take a batched gradient, or a tensor subclass; use the "pytorch" backend')
