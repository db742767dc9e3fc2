"""Building blocks for a mixture-of-experts layer of one's own."""

from typing import Any

import torch
from torch import Tensor

from tilegym._layout import SCALE_BLOCK, aligned_sizes
from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.backend.tracing import is_traced
from tilegym.ops._checks import (
    ACTIVATIONS,
    FLOATS,
    INDICES,
    check_activation,
    check_flag,
    check_int,
    check_like,
    check_shape,
    check_tensor,
    check_writable,
)
from tilegym.ops._moe import check_block_scales
from tilegym.ops._out import written_to

_ALIGN = get_op("moe_align_block_size")
_MATMUL = get_op("sorted_expert_matmul")
_BACKWARD = get_op("expert_activation_backward")
_INT32_MAX = 2**31 - 1


@built_in(
    _ALIGN,
    "Tensor topk_ids, SymInt block_size, SymInt num_experts",
    lambda ids, *sizes: tuple(ids.new_empty(size, dtype=torch.int32) for size in aligned_sizes(ids.numel(), *sizes)),
)
def moe_align_block_size(
    topk_ids: Tensor, block_size: int, num_experts: int, *, backend: str | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Sort the n places of `topk_ids` by expert, and pad each expert's to whole blocks.

    Args:
        topk_ids: of any shape, int32 or int64. An id outside 0..E-1 is left out.
        block_size, num_experts: any positive ints. The second is E.

    Returns:
        Five int32 tensors. First `[L]`, for `L = n + E * (block_size - 1)`: the flat places, expert after expert and
        ascending within each, with n for the padding and the tail. Then `[ceil(L / block_size)]`: each block's expert,
        and -1 in the tail. Then the padded total `[1]`, where each expert's places start `[E+1]`, and the most places
        that one expert has `[1]`.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or the padded list would pass
            2^30 places.

    Example:
        >>> [part.tolist() for part in ops.moe_align_block_size(torch.tensor([[1], [0], [1]]), 2, 2)]
        [[1, 3, 0, 2, 3], [0, 1, -1], [4], [0, 2, 4], [2]]
    """
    check_tensor("topk_ids", topk_ids, INDICES)
    check_int("block_size", block_size, 1)
    check_int("num_experts", num_experts, 1)
    if (length := topk_ids.numel() + num_experts * block_size) > _INT32_MAX // 2:
        raise ValueError(f"block_size: expected one that keeps the padded list below 2^30 places, got up to {length}")
    return _ALIGN(backend, (topk_ids, block_size, num_experts), {})


def _empty_products(x: Tensor, weights: Tensor, *_: Any, top_k: int, dtype: torch.dtype, **__: Any) -> Tensor:
    return x.new_empty((x.shape[0] * top_k, weights.shape[1]), dtype=dtype)


@built_in(
    _MATMUL,
    "Tensor x, Tensor weights, Tensor sorted_ids, Tensor expert_ids, Tensor padded_total, SymInt block_size, "
    "Tensor? out, SymInt top_k, Tensor? topk_weights, Tensor? x_scale, Tensor? weight_scale, ScalarType dtype",
    _empty_products,
)
def sorted_expert_matmul(
    x: Tensor,
    weights: Tensor,
    sorted_ids: Tensor,
    expert_ids: Tensor,
    padded_total: Tensor,
    block_size: int,
    out: Tensor | None = None,
    *,
    top_k: int = 1,
    topk_weights: Tensor | None = None,
    x_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> Tensor:
    """For each place f that `moe_align_block_size` has listed, row f is `weights[its expert] @ x[f // top_k]`.

    A place or an expert out of range is skipped, and a place that is listed twice gets either result. It has no
    backward kernel. Under `torch.compile` the `pytorch` backend serves a call with `out`, so that the compiler sees the
    write.

    Args:
        x, weights: `[T,K]` and `[E,N,K]`, in one float dtype, or with scales in float8_e4m3fn.
        sorted_ids: with `expert_ids` and `padded_total`, the first three results of `moe_align_block_size`.
        block_size: the one that those lists were made with.
        out: gets the listed rows and keeps the others. Without it those are zeros.
        top_k: rows of the result for each row of x.
        topk_weights: `[T * top_k]`, a factor for each row of the result.
        x_scale: `[T,ceil(K/128)]`, for x and weights in float8_e4m3fn. `weight_scale` is for their 128x128 blocks.
        dtype: of the result. By default that of `out`, or else of x, or for float8 bfloat16.

    Returns:
        `[T * top_k, N]` in `dtype`.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape.

    Example:
        >>> lists = ops.moe_align_block_size(torch.tensor([[1], [0], [1]]), 2, 2)[:3]
        >>> ops.sorted_expert_matmul(torch.ones(3, 1), torch.tensor([[[2.0]], [[3.0]]]), *lists, 2).T
        tensor([[3., 2., 3.]])
    """
    is_scaled = x_scale is not None or weight_scale is not None
    check_tensor("x", x, frozenset((torch.float8_e4m3fn, torch.float64)) if is_scaled else FLOATS)
    check_shape("x", x, "T", "K")
    check_tensor("weights", weights, frozenset((x.dtype,)), beside=x)
    check_shape("weights", weights, "E", "N", x.shape[1])
    check_int("block_size", block_size, 1, _INT32_MAX // 2)
    check_int("top_k", top_k, 1, _INT32_MAX // max(x.shape[0], 1))
    for name, table in (("sorted_ids", sorted_ids), ("expert_ids", expert_ids), ("padded_total", padded_total)):
        check_tensor(name, table, INDICES, beside=x)
    check_shape("sorted_ids", sorted_ids, "L")
    check_shape("padded_total", padded_total, 1)
    if expert_ids.shape != ((sorted_ids.shape[0] + block_size - 1) // block_size,):
        sizes = f"{list(expert_ids.shape)} for {sorted_ids.shape[0]} ids in blocks of {block_size}"
        raise ValueError(f"expert_ids: expected one for each block, got {sizes}; were they aligned to another size?")
    if topk_weights is not None:
        check_tensor("topk_weights", topk_weights, beside=x)
        check_shape("topk_weights", topk_weights, x.shape[0] * top_k)
    if is_scaled:
        if x_scale is None:
            raise TypeError("x_scale: expected a tensor, as weight_scale is given")
        check_tensor("x_scale", x_scale, beside=x)
        check_shape("x_scale", x_scale, x.shape[0], (x.shape[1] + SCALE_BLOCK - 1) // SCALE_BLOCK)
        check_block_scales("weight_scale", weight_scale, weights)
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(f"dtype: expected {' or '.join(sorted(map(str, FLOATS)))}, got {dtype}")
    if out is not None:
        check_tensor("out", out, FLOATS if dtype is None else frozenset((dtype,)), beside=x)
        check_shape("out", out, x.shape[0] * top_k, weights.shape[1])
        check_writable("out", out)
        dtype = out.dtype
    dtype = dtype or (x.dtype if x.dtype in FLOATS else torch.bfloat16)
    factors = {"topk_weights": topk_weights, "x_scale": x_scale, "weight_scale": weight_scale}
    arguments = (x, weights, sorted_ids, expert_ids, padded_total, block_size, out)
    result = _MATMUL(backend, arguments, {"top_k": top_k, **factors, "dtype": dtype})
    return written_to(out, result)


def _empty_gradients(grad: Tensor, h: Tensor, w2: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
    return h.new_empty(h.shape), h.new_empty(h.shape[0], dtype=torch.float32), h.new_empty((h.shape[0], w2.shape[1]))


@built_in(
    _BACKWARD,
    "Tensor grad, Tensor h, Tensor w2, Tensor topk_weights, Tensor offsets, Tensor token_ids, Tensor weight_ids, "
    "Tensor? grad_h, Tensor? activated, str activation, bool gated",
    _empty_gradients,
)
def expert_activation_backward(
    grad: Tensor,
    h: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    offsets: Tensor,
    token_ids: Tensor,
    weight_ids: Tensor,
    grad_h: Tensor | None = None,
    activated: Tensor | None = None,
    *,
    activation: str = "silu",
    gated: bool = True,
    backend: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Go back through the end of the experts, where row r added `weight * activation(h[r]) @ w2[e]` to its token.

    A row in no group, or with an id out of range, gives zeros. With offsets that fall the result is undefined, but no
    access is out of bounds. It has no backward kernel of its own.

    Args:
        grad: `[T,H]`, in any float dtype: the gradient of the layer's result.
        h: `[R,2I]` in that dtype, gate and then up, or `[R,I]` if not `gated`.
        w2: `[E,I,H]` in that dtype.
        offsets: `[E+1]`, int32 or int64, like the ids. Expert e has the rows from `offsets[e]` up to `offsets[e + 1]`.
        token_ids: `[R]`, each row's token. `weight_ids` has its place in `topk_weights`, which is `[R]` too.
        grad_h: if given, gets the first result. Likewise `activated` gets the last.
        activation: "silu", "gelu", "gelu_tanh", "relu" or "relu_squared".

    Returns:
        The gradient of h, like h; that of each row's weight, fp32 `[R]`; and `weight * activation(h)`, `[R,I]`, from
        which w2's gradient is made.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape.

    Example:
        >>> grad, h, w2, rows = torch.randn(3, 16), torch.randn(3, 2 * 8), torch.randn(2, 8, 16), torch.arange(3)
        >>> results = ops.expert_activation_backward(grad, h, w2, torch.rand(3), torch.tensor([0, 1, 3]), rows, rows)
        >>> [tuple(result.shape) for result in results]
        [(3, 16), (3,), (3, 8)]
    """
    check_tensor("grad", grad)
    check_shape("grad", grad, "T", "H")
    check_flag("gated", gated)
    check_activation(activation, (*ACTIVATIONS, "relu", "relu_squared"))
    check_like("w2", w2, grad)
    check_shape("w2", w2, "E", "I", grad.shape[1])
    check_like("h", h, grad)
    check_shape("h", h, "R", w2.shape[1] * (2 if gated else 1))
    check_tensor("topk_weights", topk_weights, beside=grad)
    check_shape("topk_weights", topk_weights, rows := h.shape[0])
    tables = (("offsets", offsets, w2.shape[0] + 1), ("token_ids", token_ids, rows), ("weight_ids", weight_ids, rows))
    for name, table, size in tables:
        check_tensor(name, table, INDICES, beside=grad)
        check_shape(name, table, size)
    outs = []
    for name, out, width in (("grad_h", grad_h, h.shape[1]), ("activated", activated, w2.shape[1])):
        if out is not None:
            check_like(name, out, grad)
            check_shape(name, out, rows, width)
            check_writable(name, out)
        # A traced op writes to no argument, and a kernel not to what it reads.
        outs.append(None if out is None or is_traced() or out.untyped_storage() is h.untyped_storage() else out)
    arguments = (grad, h, w2, topk_weights, offsets, token_ids, weight_ids, *outs)
    results = _BACKWARD(backend, arguments, {"activation": activation, "gated": gated})
    return written_to(grad_h, results[0]), results[1], written_to(activated, results[2])
