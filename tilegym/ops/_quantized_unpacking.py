"""`dequantize`, and products that first unpack their weights: those for which no kernel does better on the packed ones.

Unpacking costs the same for any number of rows, and the dense kernels are then the fastest. A large weight goes in
parts, so that the copy stays small beside the model. No copy outlives its product: a backward pass unpacks again.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tilegym._quantized import FLAT_SCHEMA, QuantizedWeight, flatten, unflatten
from tilegym._torch_internals import is_transformed
from tilegym.backend.dispatcher import built_in
from tilegym.backend.implementation import REFERENCE, Args, Options, needs_gradient
from tilegym.backend.launching import chained
from tilegym.backend.op import Op, get_op
from tilegym.backend.recording import forbid_plan
from tilegym.backend.selector import AUTO, get_current_backend
from tilegym.backend.tracing import Flattening
from tilegym.ops._checks import FLOATS
from tilegym.ops._gemm import gated_linear, linear, matmul
from tilegym.ops._moe import fused_moe
from tilegym.ops._quantized_checks import check_weight

_DEQUANTIZE = get_op("dequantize")
_DENSE_LINEAR = get_op("linear")

WEIGHTS = Flattening(flatten, unflatten)
SCRATCH_BYTES = 320 * 2**20  # holds gate and up of a 7B model in 16 bits


@built_in(
    _DEQUANTIZE,
    f"Tensor?[] weight, ScalarType dtype, {FLAT_SCHEMA}",
    lambda weight, dtype: weight.codes.new_empty(weight.shape, dtype=dtype),
    records=WEIGHTS,
)
def dequantize(weight: QuantizedWeight, dtype: torch.dtype, *, backend: str | None = None) -> Tensor:
    """The tensor that a quantised weight stands for, computed in fp32 and rounded once. In float64 it is exact.

    Args:
        weight: a `QuantizedWeight`.
        dtype: any float dtype.

    Returns:
        `[N,K]`, or for experts `[E,N,K]`, in `dtype`.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or the weight's fields do not fit
            its format.

    Example:
        >>> codes = torch.tensor([[1, -2, 3, 4]], dtype=torch.int8)
        >>> ops.dequantize(ops.QuantizedWeight("int8", codes, torch.tensor([[1.0, 10.0]]), (1, 2)), torch.float32)
        tensor([[ 1., -2., 30., 40.]])
    """
    check_weight("weight", weight, None)
    if not isinstance(dtype, torch.dtype) or dtype not in FLOATS:
        raise TypeError(f"dtype: expected {' or '.join(sorted(map(str, FLOATS)))}, got {dtype!r}")
    return _DEQUANTIZE(backend, (weight, dtype), {})


def dense_backend(backend: str | None) -> str | None:
    """For the dense ops around a quantised one. `cuda` has none of them, and leaves the choice to "auto"."""
    return AUTO if (get_current_backend() if backend is None else backend) == "cuda" else backend


def goes_to_cuda(op: Op, backend: str | None, args: Args, options: Options) -> bool:
    """That backend alone has kernels for many rows, and for gradients. Any other is asked only to unpack."""
    is_asked = (get_current_backend() if backend is None else backend) in (AUTO, "cuda")
    return is_asked and op.choose(backend, args, options).backend == "cuda"


def unpacked_gated_linear(
    x: Tensor, gate: QuantizedWeight, up: QuantizedWeight, activation: str, backend: str | None
) -> Tensor:
    dense, results = dense_backend(backend), []
    for run in scratch_runs(gate.out_features, 2 * gate.in_features * x.element_size()):
        weights = [dequantize(weight.narrow_rows(*run), x.dtype, backend=backend) for weight in (gate, up)]
        with _after_unpacking():
            results.append(gated_linear(x, weights[0], weights[1], activation=activation, backend=dense))
        del weights
    return results[0] if len(results) == 1 else torch.cat(results, -1)


def unpacked_moe(
    x: Tensor,
    w1: QuantizedWeight,
    w2: QuantizedWeight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    options: dict[str, Any],
    backend: str | None,
) -> Tensor:
    """Some of the experts at a time. To `fused_moe`, the others' ids are out of range, and add nothing."""
    biases = {name: options[name] for name in ("w1_bias", "w2_bias") if options[name] is not None}

    def mix(start: int, stop: int) -> Tensor:
        up, down = (dequantize(weight.narrow_experts(start, stop), x.dtype, backend=backend) for weight in (w1, w2))
        own = options | {name: bias[start:stop] for name, bias in biases.items()}
        with _after_unpacking():
            return fused_moe(x, up, down, topk_weights, topk_ids - start, **own, backend=dense_backend(backend))

    experts, hidden, inner = w2.shape
    runs = scratch_runs(experts, 3 * hidden * inner * x.element_size())
    recomputes = needs_gradient(x, topk_weights, *biases.values()) and not is_transformed()
    if recomputes:
        forbid_plan("its backward pass is no kernel's")
    total = None
    for run in runs:
        part = checkpoint(mix, *run, use_reentrant=False, preserve_rng_state=False) if recomputes else mix(*run)
        total = part if total is None else total.to(torch.promote_types(x.dtype, torch.float32)) + part
    assert total is not None
    return total.to(x.dtype)


def linear_in_parts(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None, residual: Tensor | None, backend: str | None
) -> Tensor:
    def project(start: int, stop: int) -> Tensor:
        matrix = dequantize(weight.narrow_rows(start, stop), x.dtype, backend=backend)
        own_bias, own_residual = (None if whole is None else whole[..., start:stop] for whole in (bias, residual))
        with _after_unpacking():
            return linear(x, matrix, own_bias, residual=own_residual, backend=dense_backend(backend))

    runs = scratch_runs(weight.out_features, weight.in_features * x.element_size())
    if len(runs) == 1:
        return project(*runs[0])
    out = x.new_empty((*x.shape[:-1], weight.out_features))  # logits are too large to be held twice
    for start, stop in runs:
        out[..., start:stop] = project(start, stop)
    return out


def transposed_in_parts(x: Tensor, weight: QuantizedWeight, backend: str | None) -> Tensor:
    """`x @ dequantize(weight)`, for a matrix x."""
    total = None
    for start, stop in scratch_runs(weight.out_features, weight.in_features * x.element_size()):
        matrix = dequantize(weight.narrow_rows(start, stop), x.dtype, backend=backend)
        with _after_unpacking():
            part = matmul(x[:, start:stop], matrix, backend=dense_backend(backend))
        total = part if total is None else total.to(torch.promote_types(x.dtype, torch.float32)) + part
        del matrix
    assert total is not None
    return total.to(x.dtype)


def add_transposed_in_parts(total: Tensor, x: Tensor, weight: QuantizedWeight) -> Tensor:
    """The same, added to `total`. That may be overwritten: cuBLAS adds for free only in place."""
    dense = dense_backend(None)
    for start, stop in scratch_runs(weight.out_features, weight.in_features * x.element_size()):
        columns, matrix = x[:, start:stop], dequantize(weight.narrow_rows(start, stop), x.dtype)
        call = (columns, matrix.T, None), {"activation": None, "residual": total}
        if _DENSE_LINEAR.choose(dense, *call).backend == REFERENCE:
            total = total.addmm_(columns, matrix)
        else:
            with _after_unpacking():
                total = linear(columns, matrix.T, residual=total, backend=dense)
        del matrix, call
    return total


def scratch_runs(count: int, bytes_of_each: int) -> list[tuple[int, int]]:
    """`range(count)` in runs that fit the scratch space. Long ones are whole tiles of the dense kernels."""
    length = max(1, SCRATCH_BYTES // max(1, bytes_of_each))
    if count <= length:
        return [(0, count)]
    length -= length % 256 if length > 256 else 0
    return [(start, min(start + length, count)) for start in range(0, count, length)]


@contextlib.contextmanager
def _after_unpacking() -> Iterator[None]:
    """In a chain, a dense kernel would read its weights before they have been written."""
    if torch.compiler.is_compiling():
        yield
    else:
        with chained(False):
            yield
