"""Writing down what one call does to tensors, so that a plan can do the same again.

The recorder sees every PyTorch function that the call runs. What only reads a size or a dtype is left out, since a
plan checks its arguments' layout. What it does not know makes it give up, and the call then never gets a plan.
"""

import contextlib
import ctypes
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tilegym import _torch_internals as internals
from tilegym.backend.plan_arguments import Arguments
from tilegym.backend.plan_source import Plan, Statement, build_plan


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_LAYOUT = _words(
    """__len__ device dim dtype element_size get_device is_contiguous is_cpu is_cuda is_floating_point is_meta
    is_nested itemsize layout nbytes ndim numel promote_types requires_grad shape size stride sym_max sym_min"""
)
_ALLOCATIONS = _words("empty empty_like empty_strided new_empty new_empty_strided")
_VIEWS = _words(
    """T __getitem__ as_strided chunk expand expand_as flatten mT movedim narrow permute reshape select split
    split_with_sizes squeeze transpose unbind unflatten unsqueeze view view_as"""
)
# The shapes of their results do not depend on any tensor's values.
_COMPUTATIONS = _words(
    """__and__ __eq__ __floordiv__ __invert__ __mod__ __or__ __rdiv__ __rsub__ __rtruediv__ add addmm all arange argsort
    bfloat16 cat clamp clone contiguous cumsum div eq exp flip float full full_like gather ge gt half index_select int
    le log long lt masked_fill matmul mm mul ne neg new_full new_ones new_zeros ones pad reciprocal searchsorted stack
    sub sum to zeros zeros_like"""
)
_WRITES = _words("__setitem__ add_ addcmul_ addmm_ bernoulli_ copy_ fill_ masked_fill_ mul_ zero_")
_REPEATABLE = _ALLOCATIONS | _VIEWS | _COMPUTATIONS | _WRITES

_CONSTANTS: tuple[Any, ...] = (
    bool, int, float, str, type(None), type(...), torch.Size, torch.dtype, torch.device, torch.memory_format,
    ctypes.c_int32.__base__,  # any C number
)  # fmt: skip


@dataclasses.dataclass
class Recomputed:
    """An argument for `add_call` that the plan gets from this call each time, such as the current stream."""

    function: Callable[..., Any]
    args: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Kept:
    """An argument for `add_call` that the plan keeps as it is, though the recorder does not know its type."""

    value: Any


class Recorder(TorchFunctionMode):
    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.is_paused = False
        self.problem: str | None = None  # why the call can have no plan
        self._constants: list[Any] = []
        self._arguments = Arguments(args, kwargs, self._constant)
        # By id, and weakly, so that they are freed as they would be.
        self._tensors = {id(x): (weakref.ref(x), name) for name, x in self._arguments.tensors.items()}
        self._counter = itertools.count()
        self._same_as: dict[str, str] = {}  # for a view that changes nothing, what it is a view of
        self._conditions: dict[Any, str] = {}
        self._statements: list[Statement] = []
        self._modes = _autograd_modes()
        if internals.is_any_autocast_enabled():  # the arguments' check tells on from off, but not the dtypes
            self.add_condition(_autocast_dtypes, (), _autocast_dtypes())
        if not all(x.is_cuda or x.is_cpu for x in self._arguments.tensors.values()):
            self.give_up("a plan follows the autocast of CUDA and the CPU alone")

    def finish(self, result: Any) -> Plan | None:
        """The plan of a call that returned `result`, unless the recorder has given up."""
        self.add_line("return {}", result)
        if self.problem:
            return None
        conditions = [*self._arguments.conditions, *self._conditions.values()]
        return build_plan(self._constants, self._arguments.lines, conditions, self._statements)

    def give_up(self, problem: str) -> None:
        self.problem = self.problem or problem

    @contextlib.contextmanager
    def paused(self, is_paused: bool = True) -> Iterator[None]:
        previous, self.is_paused = self.is_paused, is_paused
        try:
            yield
        except BaseException:
            self.give_up("a part of it raised an error")  # which the call may catch, and go on in another way
            raise
        finally:
            self.is_paused = previous

    def __torch_function__(self, function: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        name = getattr(function.__self__, "__name__", "") if name == "__get__" else name
        if name in _LAYOUT or self.is_paused or self.problem:
            return function(*args, **kwargs)
        with self.paused():
            result = function(*args, **kwargs)
        if name == "is_set_to" and not kwargs:
            self.add_condition(function, args, result)
        elif name not in _REPEATABLE or (name == "__getitem__" and _holds_tensor(args[1])):
            self.give_up(f"it uses `{name}`, which is not known to be repeatable")
        elif name in _ALLOCATIONS and not result.requires_grad and self._allocates_directly(result):
            empty = internals.EMPTY_STRIDED[result.device.type]
            self.add_call(empty, (tuple(result.shape), result.stride(), result.dtype), {}, result, is_pure=True)
        else:
            self.add_call(function, args, kwargs, result, is_pure=name not in _WRITES and "out" not in kwargs)
            if name in _VIEWS and isinstance(result, Tensor) and _place_of(result) == _place_of(args[0]):
                source = self._tensor(args[0])
                self._same_as[self._tensor(result)] = self._same_as.get(source, source)
        return result

    def add_call(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any = None, *, is_pure: bool = False
    ) -> None:
        """Have the plan make this call, which has just been made."""
        reads: set[str] = set()
        text = self._call(function, args, kwargs, reads, self._same_as if result is None else {})
        self._add_assignment(Statement(text, reads, is_pure=is_pure), result)

    def add_line(self, template: str, *values: Any) -> None:
        reads: set[str] = set()
        listed = ", ".join([self._source(value, reads, {}) for value in values])
        self._statements.append(Statement(template.format(listed), reads))

    def add_condition(self, function: Callable[..., Any], args: Sequence[Any], answer: Any) -> None:
        """The plan holds only if `function(*args)` gives this answer at its start."""
        reads: set[str] = set()
        text = f"{self._call(function, args, {}, reads, {})} == {self._constant(answer)}"
        if not reads.issubset(self._arguments.tensors):
            self.give_up("it asks a question about a tensor that does not exist at its start")
        self._conditions[text if args else (function, answer)] = text

    def apply(self, function: Any, args: Sequence[Any]) -> Any:
        """Run `function.apply(*args)`. In the plan, its forward pass is what is recorded of it here."""
        outer, inner = (self._statements, dict(self._tensors), self._modes), list[Statement]()

        def forward(ctx: Any) -> Any:
            with self.paused(False):
                self._statements, self._modes = inner, _autograd_modes()
                result = function.forward(_Context(ctx, self), *args)
                self.add_line("return {}", result)
            return result

        # Autograd needs the tensors, in their places. The first place is the `Choice`'s, or another plain value's.
        apply, tensors = _apply_with_given_forward(function), [x if isinstance(x, Tensor) else None for x in args[1:]]
        with self.paused():
            result = apply(forward, *tensors)
        self._statements, self._tensors, self._modes = outer
        reads: set[str] = set()
        listed = ", ".join(["forward", *(self._source(x, reads, {}) for x in tensors)])
        self._add_assignment(Statement(f"{self._constant(apply)}({listed})", reads, forward=inner), result)
        return result

    def _allocates_directly(self, like: Tensor) -> bool:
        """Inductor's allocator is the quickest. It uses the current GPU, and fills nothing in deterministic mode."""
        if like.device.type not in internals.EMPTY_STRIDED:
            return False
        wanted = {internals.is_deterministic: False} | (
            {internals.current_device: like.device.index} if like.is_cuda else {}
        )
        for question in wanted:
            self.add_condition(question, (), question())
        return all(question() == answer for question, answer in wanted.items())

    def _add_assignment(self, statement: Statement, result: Any) -> None:
        if _autograd_modes() != self._modes:
            self.give_up("it switches gradients or autocast")
        statement.writes = writes = list[str]()
        target = self._target(result, writes)
        if writes:
            statement.text = f"{target} = {statement.text}"
        self._statements.append(statement)

    def _target(self, result: Any, writes: list[str]) -> str:
        if isinstance(result, (tuple, list)):
            return f"[{', '.join([self._target(item, writes) for item in result])}]"
        if isinstance(result, Tensor) and self._name_of(result) is None:
            writes.append(f"t{next(self._counter)}")
            self._tensors[id(result)] = weakref.ref(result), writes[-1]
            return writes[-1]
        if not (result is None or isinstance(result, Tensor)):
            self.give_up(f"it goes on with a {type(result).__name__} that a replayed call returned")
        return "_"

    def _call(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], reads: set[str], renamed: dict[str, str]
    ) -> str:
        listed = [self._source(value, reads, renamed) for value in args]
        listed += [f"{name}={self._source(value, reads, renamed)}" for name, value in kwargs.items()]
        return f"{self._constant(function)}({', '.join(listed)})"

    def _source(self, value: Any, reads: set[str], renamed: dict[str, str]) -> str:
        """An expression that makes the value again, from the plan's own tensors."""
        if isinstance(value, Tensor):
            name = self._tensor(value)
            reads.add(name := renamed.get(name, name))
            return name
        if value is None:
            return "None"
        if isinstance(value, Recomputed):
            return self._call(value.function, value.args, {}, reads, renamed)
        if _is_constant(value):
            return self._constant(value.value if isinstance(value, Kept) else value)
        if type(value) in (tuple, list):
            items = "".join([f"{self._source(item, reads, renamed)}, " for item in value])
            return f"({items})" if type(value) is tuple else f"[{items}]"
        if hasattr(value, "_fields"):
            return self._call(type(value), value, {}, reads, renamed)
        if dataclasses.is_dataclass(value):
            return self._call(type(value), (), vars(value), reads, renamed)
        self.give_up(f"it passes on a {type(value).__name__}, which may change or hide a tensor")
        return "None"

    def _tensor(self, x: Tensor) -> str:
        name = self._name_of(x)
        if name is None:
            self.give_up("it uses a tensor that is neither an argument nor its own")
        return name or "None"

    def _name_of(self, x: Tensor) -> str | None:
        known = self._tensors.get(id(x))
        return known[1] if known is not None and known[0]() is x else None

    def _constant(self, value: Any) -> str:
        self._constants.append(value)
        return f"c{len(self._constants) - 1}"


class _Context:
    """Stands in for autograd's `ctx` in a forward pass, and records what is kept on it."""

    _ctx: Any
    _recorder: Recorder

    def __init__(self, ctx: Any, recorder: Recorder) -> None:
        vars(self).update(_ctx=ctx, _recorder=recorder, needs_input_grad=ctx.needs_input_grad)

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = value
        setattr(self._ctx, name, value)
        self._recorder.add_line(f"ctx.{name} = {{}}", value)

    def __getattr__(self, name: str) -> Callable[..., None]:
        def method(*args: Any) -> None:
            getattr(self._ctx, name)(*args)
            self._recorder.add_line(f"ctx.{name}({{}})", *args)

        return method


@functools.cache
def _apply_with_given_forward(function: Any) -> Callable[..., Any]:
    """`apply` of a twin of the `autograd.Function`, which takes its forward pass for its first argument."""
    passes = {"forward": lambda ctx, forward, *_: forward(ctx), "backward": function.backward}
    twin = type(function.__name__, (torch.autograd.Function,), {name: staticmethod(f) for name, f in passes.items()})
    return internals.bare_apply(twin)


def _autograd_modes() -> tuple[bool, Any]:
    """Whether gradients are on, and what autocast is set to."""
    return torch.is_grad_enabled(), internals.is_any_autocast_enabled() and _autocast_dtypes()


def _autocast_dtypes() -> tuple[Any, ...]:
    cuda, cpu = torch.is_autocast_enabled("cuda"), torch.is_autocast_enabled("cpu")
    return cuda and torch.get_autocast_dtype("cuda"), cpu and torch.get_autocast_dtype("cpu")


def _is_constant(value: Any) -> bool:
    if isinstance(value, _CONSTANTS):
        return True
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    if isinstance(value, slice):
        return _is_constant((value.start, value.stop, value.step))
    record = getattr(value, "__dataclass_params__", None)
    return record is not None and record.frozen and not _holds_tensor(value)


def _holds_tensor(value: Any) -> bool:
    if dataclasses.is_dataclass(value):
        value = tuple(vars(value).values())
    return any(map(_holds_tensor, value)) if isinstance(value, (tuple, list)) else isinstance(value, Tensor)


def _place_of(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.storage_offset(), x.dtype
