"""Registering ops with `torch.library`, so that torch.compile and other tracers can call the kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from tilegym._torch_internals import below_autograd, mark_constant
from tilegym._torch_internals import is_traced as is_traced
from tilegym._versions import source_digest
from tilegym.backend.implementation import Args, Options, needs_gradient
from tilegym.backend.recording import guarded

F = TypeVar("F", bound=Callable[..., Any])

_library = torch.library.Library("tilegym", "DEF")


class Flattening(NamedTuple):
    """For an op whose positional arguments hold records: turns them into what its schema lists, and back."""

    flatten: Callable[[Args], Args]
    unflatten: Callable[[Args], Args]


def is_captured(x: Tensor) -> bool:
    """Whether work on `x` is going into a CUDA graph, and so cannot wait for the device."""
    return x.is_cuda and not torch.compiler.is_compiling() and guarded(torch.cuda.is_current_stream_capturing)


def run_while_tracing(function: F) -> F:
    """Have torch.compile call the function as it traces, and take the result for a constant."""
    mark_constant(function)
    return function


def define_library_op(
    name: str,
    parameters: str,
    results: Callable[..., Any],
    option_names: tuple[str, ...],
    run: Callable[[str, bool, Args, Options], Any],
    train: Callable[[str, bool, Args, Options], Any],
    returns_list: bool,
    records: Flattening | None,
) -> Callable[[str, bool, Args, Options], Any]:
    """Register `torch.ops.tilegym.<name>`, and return a function that calls a backend through it.

    `parameters` is the schema of the op's arguments and then its options; `results` makes empty results from them.
    A tracer that follows gradients never sees this op, but the training ops that `train` calls.
    """

    def split(flat: Args) -> tuple[Args, Options]:
        count = len(flat) - len(option_names)
        args = flat[:count] if records is None else records.unflatten(flat[:count])
        return args, dict(zip(option_names, flat[count:], strict=True))

    def fake(backend: str, is_auto: bool, source: str, *flat: Any) -> list[Tensor]:
        args, options = split(flat)
        return _as_list(results(*args, **options))

    def differentiable(backend: str, is_auto: bool, source: str, *flat: Any) -> list[Tensor]:
        if needs_gradient(*flat):
            return _as_list(train(backend, is_auto, *split(flat)))
        with below_autograd():
            return operator(backend, is_auto, source, *flat)

    operator = _define(
        name,
        f"bool is_auto, str source, {parameters}) -> Tensor[]",
        lambda backend, is_auto, source, *flat: _as_list(run(backend, is_auto, *split(flat))),
        fake,
    )
    _library.impl(name, differentiable, "Autograd")

    def call(backend: str, is_auto: bool, args: Args, options: Options) -> Any:
        args = args if records is None else records.flatten(args)
        outputs = operator(backend, is_auto, _source(), *args, *[options[option] for option in option_names])
        if returns_list:
            return list(outputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return call


def define_library_training_op(
    name: str, schema: str, results: Callable[..., Any], run: Callable[..., Any]
) -> Callable[..., Any]:
    """Register a training op as `torch.ops.tilegym.<name>`. Like `run`, it takes a `Choice`'s fields first."""
    rest_of_schema = f"bool is_auto, {schema.removeprefix('(')}"
    return _define(name, rest_of_schema, run, lambda backend, is_auto, *args: results(*args))


@run_while_tracing
def _source() -> str:
    """torch.compile keeps traced backward passes on disk, and cannot tell that an upgrade has changed the training
    ops."""
    return source_digest()


def _define(name: str, rest_of_schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    _library.define(f"{name}(str backend, {rest_of_schema}", tags=(torch.Tag.needs_exact_strides,))
    operator = getattr(torch.ops.tilegym, name).default
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, fake, lib=_library)
    return operator


def _as_list(result: Any) -> list[Tensor]:
    return list(result) if isinstance(result, (tuple, list)) else [result]
