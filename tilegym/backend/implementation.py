"""An op's implementation on one backend, and the checks by which it declines a call."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tilegym._torch_internals import TRACING_TENSORS, is_transformed
from tilegym.backend.recording import forbid_plan

REFERENCE = "pytorch"  # the backend that serves every op

Args = tuple[Any, ...]
Options = dict[str, Any]
Declines = Callable[..., str | None]

PLAIN_TENSORS = (Tensor, torch.nn.Parameter, *TRACING_TENSORS)


def tensors_in(*values: Any) -> list[Tensor]:
    """Those among the values, and in the lists and records among them."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple)):
            tensors += tensors_in(*value)
    return tensors


def needs_gradient(*values: Any) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(*values))


class Implementation:
    """A function that PyTorch can see through: autograd and torch.compile follow what it does."""

    opaque = False
    is_experimental = False  # its tiles have not been tuned on a GPU
    leads = False  # "auto" asks it before the other backends

    def __init__(
        self,
        backend: str,
        function: Callable[..., Any],
        declines: Declines | None = None,
        defers: Declines | None = None,
    ) -> None:
        self.backend = backend
        self.function = function
        self.run = function
        self.declines = declines
        self.defers = defers  # gives a reason where the next backend measured faster; only "auto" asks

    def refusal(self, args: Args, options: Options) -> str | None:
        return None if self.declines is None else self.declines(*args, **options)


class KernelImplementation(Implementation):
    """A function that hands raw memory to a kernel, behind the back of autograd and of tracing."""

    opaque = True

    def __init__(self, gradient_refusal: Callable[[str, Args, Options], str | None], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._gradient_refusal = gradient_refusal

    def refusal(self, args: Args, options: Options) -> str | None:
        trains = False
        for tensor in tensors_in(*args, *options.values()):
            trains = trains or tensor.requires_grad
            if type(tensor) not in PLAIN_TENSORS:
                return f"{type(tensor).__name__} is a tensor subclass"
        if is_transformed():
            return "a torch.func transform or forward-mode AD is active"
        if trains and torch.is_grad_enabled() and (reason := self._gradient_refusal(self.backend, args, options)):
            return reason
        return None if self.declines is None else self.declines(*args, **options)


class ForeignImplementation(Implementation):
    """A user's function for a built-in op.

    It may leave out keyword options, so it outlives the op's gaining one, and then declines the calls that use them.
    """

    def __init__(
        self, backend: str, function: Callable[..., Any], declines: Declines | None, defaults: Mapping[str, Any]
    ) -> None:
        super().__init__(backend, function, declines)
        self.run = self._run
        self._untaken = _untaken(function, defaults)
        self._untaken_by_declines = {} if declines is None else _untaken(declines, defaults)

    def refusal(self, args: Args, options: Options) -> str | None:
        forbid_plan("the `declines` of a user's function may look at anything")
        for name, default in self._untaken.items():
            if isinstance(options[name], Tensor) or options[name] != default:
                return f"its function does not take `{name}`"
        return None if self.declines is None else self.declines(*args, **_without(options, self._untaken_by_declines))

    def _run(self, *args: Any, **options: Any) -> Any:
        result = self.function(*args, **_without(options, self._untaken))
        results = result if isinstance(result, tuple) else (result,)
        if needs_gradient(*args, *options.values()) and not needs_gradient(*results):
            raise RuntimeError(
                f"backend {self.backend!r} returned a result that is cut from the autograd graph; "
                "give it a backward, or have its `declines` refuse calls that need gradients"
            )
        return result


def _untaken(function: Callable[..., Any], defaults: Mapping[str, Any]) -> Options:
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # a C function has no signature to read
        return {}
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return {}
    return {name: default for name, default in defaults.items() if name not in parameters}


def _without(options: Options, names: Options) -> Options:
    return {name: value for name, value in options.items() if name not in names}
