"""Low-rank adapters beside a base product of any kind: a shrink of its input, and an expand into its results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.ops._checks import (
    INDICES,
    check_activation,
    check_int,
    check_like,
    check_shape,
    check_tensor,
    checked_float,
)

_LORA_SHRINK = get_op("lora_shrink")
_LORA_EXPAND = get_op("lora_expand")


def _parts(x: Tensor, downs: list[Tensor], *, part_features: int | None, **_: Any) -> Tensor:
    count = 1 if part_features is None else -(-x.shape[1] // part_features)
    return x.new_empty(
        (count, x.shape[0], sum(down.shape[0] for down in downs)), dtype=torch.promote_types(x.dtype, torch.float32)
    )


def _outputs(parts: Tensor, ups: list[Tensor], results: list[Tensor], *, activation: str | None, **_: Any) -> Any:
    return [result.new_empty(result.shape) for result in (results if activation is None else results[:1])]


@built_in(
    _LORA_SHRINK,
    "Tensor x, Tensor[] downs, SymInt? part_features, Tensor? norm_weight, float eps, float offset",
    _parts,
)
def lora_shrink(
    x: Tensor,
    downs: Sequence[Tensor],
    *,
    part_features: int | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    backend: str | None = None,
) -> Tensor:
    """`x @ cat(downs).T`, in parts whose sum it is.

    Adapters of different dtypes or strides take a launch each. It has no backward kernel.

    Args:
        x: `[M,K]`, in any float dtype.
        downs: each adapter's first matrix, `[rank,K]`, in any float dtype.
        part_features: a multiple of 64. Each part sums over that many features: more parts give the shrink more blocks,
            and the expand more to add. By default there is one.
        norm_weight: `[K]`, to take `rms_norm(x, None, norm_weight, eps, offset=offset)` for x.

    Returns:
        `[parts,M,sum of the ranks]`, in fp32, or in float64 if x is.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape.

    Example:
        >>> ops.lora_shrink(torch.randn(3, 256), [torch.randn(8, 256), torch.randn(4, 256)], part_features=128).shape
        torch.Size([2, 3, 12])
    """
    check_tensor("x", x)
    check_shape("x", x, "M", "K")
    if x.shape[1] == 0:
        raise ValueError("x: expected at least one feature")
    downs = _checked_list("downs", downs)
    for index, down in enumerate(downs):
        check_tensor(f"downs[{index}]", down, beside=x)
        check_shape(f"downs[{index}]", down, "rank", x.shape[1])
        check_int(f"the rank of downs[{index}]", down.shape[0], 1)
    if part_features is not None:
        check_int("part_features", part_features, 1)
        if part_features % 64:
            raise ValueError(f"part_features: expected a multiple of 64, got {part_features}")
    _check_optional("norm_weight", norm_weight, x, x.shape[1])
    norm = {
        "norm_weight": norm_weight,
        "eps": checked_float("eps", eps, 0.0),
        "offset": checked_float("offset", offset),
    }
    return _LORA_SHRINK(backend, (x, downs), {"part_features": part_features, **norm})


@built_in(
    _LORA_EXPAND,
    "Tensor parts, Tensor[] ups, Tensor[] results, int[] targets, float[] scales, Tensor?[] up_biases, "
    "Tensor?[] gains, int[] numbers, Tensor? choices, Tensor?[] biases, str? activation, Tensor? residual",
    _outputs,
    returns_list=True,
)
def lora_expand(
    parts: Tensor,
    ups: Sequence[Tensor],
    results: Sequence[Tensor],
    *,
    targets: Sequence[int] | None = None,
    scales: Sequence[float] | None = None,
    up_biases: Sequence[Tensor | None] | None = None,
    gains: Sequence[Tensor | None] | None = None,
    numbers: Sequence[int] | None = None,
    choices: Tensor | None = None,
    biases: Sequence[Tensor | None] | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    backend: str | None = None,
) -> list[Tensor]:
    """New results: each adapter in turn makes its own `(result + scale * (shrunk @ up.T + up_bias)) * gains`.

    It is one launch, compiled for each arrangement of adapters. For 16-bit results, `cutile` rounds the operands of
    more than one row to TF32. It has no backward kernel.

    Args:
        parts: from `lora_shrink`. Their sum has the columns of each adapter's `shrunk`, in the order of `ups`.
        ups: each adapter's second matrix, `[N,rank]`, in any float dtype.
        results: the base products, `[M,N]`, in one dtype. Each has its own N.
        targets: for each adapter, the index of its result. By default, that is its own index.
        scales, up_biases, gains: for each adapter a float (1), and `[N]` or None. The gains are DoRA's.
        numbers, choices: an int for each adapter, and integers `[M]`. A row takes the adapters whose number it chose.
        biases: for each result, `[N]` or None, added after its adapters.
        activation: of two results, make the one `activation(first) * second`.
        residual: `[M,N]`, added last, if one tensor is returned.

    Returns:
        A list with a new tensor like each result, or with an `activation` just one.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or a list has the wrong length.

    Example:
        >>> x, weight, down, up = torch.randn(3, 64), torch.randn(32, 64), torch.randn(8, 64), torch.randn(32, 8)
        >>> (out,) = ops.lora_expand(ops.lora_shrink(x, [down]), [up], [x @ weight.T], scales=[2.0])
        >>> torch.allclose(out, x @ (weight + 2 * up @ down).T, atol=1e-3)
        True
    """
    check_tensor("parts", parts)
    check_shape("parts", parts, "parts", "M", "ranks")
    if parts.shape[0] == 0:
        raise ValueError("parts: expected at least one")
    ups, results = _checked_list("ups", ups), _checked_list("results", results)
    for index, result in enumerate(results):
        check_tensor(f"results[{index}]", result, beside=parts)
        check_like(f"results[{index}]", result, results[0])
        check_shape(f"results[{index}]", result, parts.shape[1], "N")
    if (numbers is None) != (choices is None):
        raise ValueError("numbers: expected both numbers and choices, or neither")
    options: dict[str, Any] = {
        "targets": _one_each("targets", list(range(len(ups))) if targets is None else targets, ups),
        "scales": [checked_float("scales", scale) for scale in _one_each("scales", scales, ups, 1.0)],
        "up_biases": _one_each("up_biases", up_biases, ups),
        "gains": _one_each("gains", gains, ups),
        "numbers": _one_each("numbers", numbers, ups, 0),
        "choices": choices,
        "biases": _one_each("biases", biases, results),
        "activation": activation,
        "residual": residual,
    }
    _check_adapters(parts, ups, results, **options)
    _check_ending(results, **options)
    return _LORA_EXPAND(backend, (parts, ups, results), options)


def _check_adapters(parts: Tensor, ups: list[Tensor], results: list[Tensor], **options: Any) -> None:
    for index, (up, target) in enumerate(zip(ups, options["targets"], strict=True)):
        check_int(f"targets[{index}]", target, 0, len(results) - 1)
        check_int(f"numbers[{index}]", options["numbers"][index], 0, 2**31 - 1)
        check_tensor(f"ups[{index}]", up, beside=parts)
        check_shape(f"ups[{index}]", up, results[target].shape[1], "rank")
        check_int(f"the rank of ups[{index}]", up.shape[1], 1)
        for name in ("up_biases", "gains"):
            _check_optional(f"{name}[{index}]", options[name][index], parts, up.shape[0])
    check_shape("parts", parts, "parts", "M", sum(up.shape[1] for up in ups))
    if options["choices"] is not None:
        check_tensor("choices", options["choices"], INDICES, beside=parts)
        check_shape("choices", options["choices"], parts.shape[1])


def _check_ending(
    results: list[Tensor], *, biases: list[Tensor | None], activation: str | None, residual: Tensor | None, **_: Any
) -> None:
    for index, (result, bias) in enumerate(zip(results, biases, strict=True)):
        _check_optional(f"biases[{index}]", bias, result, result.shape[1])
    if activation is not None:
        check_activation(activation)
        if len(results) != 2:
            raise ValueError(f"results: expected two with an activation, got {len(results)}")
        check_shape("results[1]", results[1], *results[0].shape)
    if residual is not None:
        if activation is None and len(results) != 1:
            raise ValueError(f"residual: expected None, as {len(results)} tensors are returned")
        check_like("residual", residual, results[0])
        check_shape("residual", residual, *results[0].shape)


def _check_optional(name: str, vector: Tensor | None, beside: Tensor, size: int) -> None:
    if vector is not None:
        check_tensor(name, vector, beside=beside)
        check_shape(name, vector, size)


def _checked_list(name: str, values: Sequence[Any]) -> list[Any]:
    if not isinstance(values, (list, tuple)):
        raise TypeError(f"{name}: expected a list, got {type(values).__name__}")
    if len(values) == 0:
        raise ValueError(f"{name}: expected a list that is not empty")
    return list(values)


def _one_each(name: str, values: Sequence[Any] | None, owners: list[Tensor], default: Any = None) -> list[Any]:
    listed = [default] * len(owners) if values is None else _checked_list(name, values)
    if len(listed) != len(owners):
        raise ValueError(f"{name}: expected a list of {len(owners)}, got {len(listed)}")
    return listed
