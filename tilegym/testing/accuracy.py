"""Judging a result: by relative norm against float64, within about twice PyTorch's own error in the same dtype."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilegym.backend.implementation import tensors_in


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """`|actual - expected| / |expected|` in the 2-norm. Infinities must match, and NaN never does.

    Args:
        actual, expected: of one shape, in any dtypes and on any devices. They are compared in float64.

    Returns:
        The error: 0 if they are equal, and infinity for a mismatch that is not finite or where only zeros are expected.

    Raises:
        AssertionError: the shapes differ.

    Example:
        >>> from tilegym import testing
        >>> testing.relative_error(torch.tensor([3.0, 5.0]), torch.tensor([3.0, 4.0]))
        0.2
    """
    if actual.shape != expected.shape:
        raise AssertionError(f"expected shape {tuple(expected.shape)}, got {tuple(actual.shape)}")
    actual, expected = actual.detach().to(expected.device, torch.float64), expected.detach().double()
    difference = torch.where(actual == expected, 0, actual - expected).norm().item()
    size = expected.nan_to_num(0, 0, 0).norm().item()
    if difference == 0:
        return 0.0
    return difference / size if size > 0 and math.isfinite(difference) else math.inf


def tolerance(dtype: torch.dtype, pytorch_error: float = 0.0) -> float:
    """Twice PyTorch's error, and no less than a few roundings: PyTorch can be exact by luck."""
    if not dtype.is_floating_point:
        return 0.0
    floor = 16 * torch.finfo(dtype).eps if dtype == torch.float32 else torch.finfo(dtype).eps / 2
    return max(2 * pytorch_error, floor)


def excess(error: float, allowed: float) -> str | None:
    """Why this error fails, if it does. A tolerance of 1 or more would pass zeros, so nothing passes it."""
    return None if error <= allowed < 1 else f"relative error {error:.3g}, where {allowed:.3g} is allowed"


def assert_close(actual: Tensor, expected: Tensor, *, pytorch: Tensor | None = None) -> None:
    """Hold a result to the exact one, by `relative_error`.

    Args:
        actual, expected: of one shape; the second usually in float64.
        pytorch: what PyTorch gets in `actual`'s dtype. Twice its error is allowed, and always a few roundings.

    Raises:
        AssertionError: the error is larger, or the shapes differ.

    Example:
        >>> from tilegym import testing
        >>> x = torch.randn(64, dtype=torch.bfloat16)
        >>> testing.assert_close(ops.softmax(x), x.double().softmax(0), pytorch=x.softmax(0))
    """
    allowed = tolerance(actual.dtype, 0.0 if pytorch is None else relative_error(pytorch, expected))
    if problem := excess(relative_error(actual, expected), allowed):
        raise AssertionError(problem)


def assert_matches_reference(op: Callable[..., Any], *args: Any, backend: str, **kwargs: Any) -> Any:
    """Run `op(*args, **kwargs)` on `backend`, and hold each result to the float64 reference.

    Returns:
        The op's results.

    Raises:
        AssertionError: a result fails `assert_close` or has another dtype than the reference's, an argument changed, or
            the reference itself errs too much in this dtype to judge by.

    Example:
        >>> from tilegym import testing
        >>> with testing.emulate():
        ...     out = testing.assert_matches_reference(ops.softmax, torch.randn(4, 100), backend="cutile")
    """
    tensors = tensors_in(*args, *kwargs.values())
    before = [tensor.detach().clone() for tensor in tensors]
    result = op(*args, **kwargs, backend=backend)
    torch.testing.assert_close(tensors, before, rtol=0, atol=0, equal_nan=True, msg="an argument was changed")
    same_dtype = op(*args, **kwargs, backend="pytorch")
    exact = exact_result(op, *args, **kwargs)
    for actual, pytorch, expected in zip(*map(as_tuple, (result, same_dtype, exact)), strict=True):
        if actual.dtype != pytorch.dtype:
            raise AssertionError(f"expected dtype {pytorch.dtype}, got {actual.dtype}")
        if not (error := relative_error(pytorch, expected)) < max(0.05, tolerance(pytorch.dtype)):
            raise AssertionError(
                f"the reference itself errs by {error:.3g} in {pytorch.dtype}, which would excuse anything"
            )
        assert_close(actual, expected, pytorch=pytorch)
    return result


def assert_gradients_match_reference(op: Callable[..., Any], *args: Any, backend: str, **kwargs: Any) -> Any:
    """Run `op(*args, **kwargs)` on `backend`, and hold its results and gradients to the float64 reference.

    The results' gradients are random.

    Returns:
        The gradient of each argument that requires one.

    Raises:
        AssertionError: a result or a gradient errs too much, or an argument or an incoming gradient changed.

    Example:
        >>> from tilegym import testing
        >>> x = torch.randn(4, 100, requires_grad=True)
        >>> with testing.emulate():
        ...     (grad,) = testing.assert_gradients_match_reference(ops.softmax, x, backend="cutile")
    """
    with torch.enable_grad():
        results = as_tuple(assert_matches_reference(op, *args, backend=backend, **kwargs))
    incoming = tuple(torch.empty_like(result).copy_(torch.randn(result.shape, device="cpu")) for result in results)
    tensors = tensors_in(*args, *kwargs.values(), *incoming)
    before = [tensor.detach().clone() for tensor in tensors]
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    gradients = _pull_back(results, incoming, leaves)
    torch.testing.assert_close(tensors, before, rtol=0, atol=0, equal_nan=True, msg="a tensor was changed")
    same_dtype = gradients_of(op, incoming, *args, **kwargs, backend="pytorch")
    exact = exact_result(gradients_of, op, tuple(map(_in_float64, incoming)), *args, **kwargs)
    for number, (actual, pytorch, expected) in enumerate(zip(gradients, same_dtype, exact, strict=True)):
        # Even an fp32 leaf's gradient passes through tensors in the dtype of the first argument.
        allowed = max(tolerance(x.dtype, relative_error(pytorch, expected)) for x in (actual, tensors[0]))
        if problem := excess(relative_error(actual, expected), allowed):
            raise AssertionError(f"gradient {number}: {problem}")
    return gradients


def gradients_of(op: Callable[..., Any], incoming: tuple[Tensor, ...], *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """Those of the arguments that require one, given those of the op's results."""
    leaves = [tensor for tensor in tensors_in(*args, *kwargs.values()) if tensor.requires_grad]
    with torch.enable_grad():
        return _pull_back(as_tuple(op(*args, **kwargs)), incoming, leaves)


def _pull_back(results: tuple[Tensor, ...], incoming: tuple[Tensor, ...], leaves: list[Tensor]) -> tuple[Tensor, ...]:
    live = [pair for pair in zip(results, incoming, strict=True) if pair[0].requires_grad]
    return torch.autograd.grad([result for result, _ in live], leaves, [gradient for _, gradient in live])


def exact_result(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The reference's result in float64."""
    return op(
        *map(_in_float64, args), **{name: _in_float64(value) for name, value in kwargs.items()}, backend="pytorch"
    )


def as_tuple(result: Any) -> tuple[Tensor, ...]:
    return tuple(result) if isinstance(result, (tuple, list)) else (result,)


def _in_float64(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_in_float64, value))
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.detach().double().requires_grad_(value.requires_grad)
    return value
