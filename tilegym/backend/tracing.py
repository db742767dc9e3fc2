"""What torch.compile and PyTorch's other tracers need in order to meet a kernel."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from tilegym.backend.implementation import REFERENCE, Args, Implementation, Options, needs_gradient

F = TypeVar("F", bound=Callable[..., Any])

_library = torch.library.Library("tilegym", "DEF")


def is_traced() -> bool:
    """Whether PyTorch is recording this call, and so cannot be handed a raw kernel launch."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def run_while_tracing(function: F) -> F:
    """`torch.compiler.assume_constant_result`, less its import of Dynamo, which takes seconds and loads Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def define_library_op(
    name: str,
    parameters: str,
    results: Callable[..., Any],
    option_names: tuple[str, ...],
    implementations: dict[str, Implementation],
) -> Callable[[str, Args, Options], Any]:
    """Register `torch.ops.tilegym.<name>`, and return a function that calls an implementation through it.

    `parameters` is the schema of the op's arguments and then its options; `results` makes empty results from them.
    """

    def call_flat(function: Callable[..., Any], flat: Args) -> list[Tensor]:
        count = len(flat) - len(option_names)
        result = function(*flat[:count], **dict(zip(option_names, flat[count:], strict=True)))
        return list(result) if isinstance(result, tuple) else [result]

    def differentiable(backend: str, *flat: Any) -> list[Tensor]:
        if needs_gradient(*flat):  # a graph that was traced without gradients is now run with them
            return call_flat(implementations[REFERENCE].run, flat)
        with torch._C._AutoDispatchBelowAutograd():
            return operator(backend, *flat)

    _library.define(f"{name}(str backend, {parameters}) -> Tensor[]", tags=(torch.Tag.needs_exact_strides,))
    operator = getattr(torch.ops.tilegym, name).default
    _library.impl(
        name, lambda backend, *flat: call_flat(implementations[backend].run, flat), "CompositeExplicitAutograd"
    )
    _library.impl(name, differentiable, "Autograd")
    torch.library.register_fake(operator, lambda backend, *flat: call_flat(results, flat), lib=_library)

    def call(backend: str, args: Args, options: Options) -> Any:
        outputs = operator(backend, *args, *[options[option] for option in option_names])
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return call
