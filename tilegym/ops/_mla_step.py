"""DeepSeek-V2's latent attention for one new token per sequence, on its compressed cache."""

from typing import Any

from torch import Tensor

from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.ops._checks import (
    INDICES,
    check_like,
    check_shape,
    check_tensor,
    check_writable,
    checked_float,
    format_shape,
)
from tilegym.ops._out import mark_written

_LATENT_STEP = get_op("latent_attention_step")


def _result(q: Tensor, kv: Tensor, *rest: Any, scale: float) -> Tensor:
    up_weight, (batch, heads, width) = rest[-1], q.shape
    rotary = kv.shape[1] - up_weight.shape[1]
    return q.new_empty((batch, heads, up_weight.shape[0] // heads - (width - rotary)))


@built_in(
    _LATENT_STEP,
    "Tensor q, Tensor kv, Tensor(a!) pages, Tensor block_table, Tensor positions, Tensor cos, Tensor sin, "
    "Tensor norm_weight, float eps, Tensor up_weight, float scale",
    _result,
)
def latent_attention_step(
    q: Tensor,
    kv: Tensor,
    pages: Tensor,
    block_table: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    norm_weight: Tensor,
    eps: float,
    up_weight: Tensor,
    *,
    scale: float,
    backend: str | None = None,
) -> Tensor:
    """Normalise and rotate a new token's latent, **write it to its page**, and attend to the row's tokens so far.

    No key or value is ever expanded: the keys' half of `up_weight` is applied to q, and the values' half to the result.

    That is all of a DeepSeek-V2 layer between the projections of q and kv and that of the output. It replays in a CUDA
    graph. The kernels take L up to 512, N up to 256 and R up to 128, and are shaped for a T that is a power of two. It
    has no backward kernel. Under `torch.compile` the `pytorch` backend serves it, so that the compiler sees the write.

    Args:
        q: `[B,H,N+R]`. Its last R features take RoPE, in which features 2j and 2j + 1 turn together.
        kv: `[B,L+R]` in q's dtype. Its first L features take an RMSNorm with `norm_weight` (`[L]`) and `eps`, and the
            others RoPE.
        pages: `[P,T,L+R]` in q's dtype. Token t of row b lies in slot `t % T` of page `block_table[b, t // T]`. Slots
            that no row sees may hold NaN.
        block_table: `[B,M]`, int32 or int64, like `positions`. Entries past a row's new token are not followed.
        positions: `[B]`, how many tokens came before the new one. Rows that pad a batch may all have position 0 and the
            same page. A row whose position or page is out of range writes nothing, and its result is undefined.
        cos: `[B,R/2]` in any float dtype, like `sin`.
        up_weight: `[H*(N+V),L]` in q's dtype, the weight of `kv_b_proj`: for each head, N rows for its key and then V
            for its value.
        scale: multiplies the scores.

    Returns:
        `[B,H,V]` in q's dtype.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or `eps` is negative.

    Example:
        >>> q, kv, pages = torch.randn(1, 4, 16 + 8), torch.randn(1, 32 + 8), torch.randn(5, 16, 32 + 8)
        >>> where, angles = (torch.tensor([[3, 1]]), torch.tensor([20])), torch.randn(1, 4)
        >>> weights = torch.ones(32), 1e-6, torch.randn(4 * (16 + 12), 32)
        >>> ops.latent_attention_step(q, kv, pages, *where, angles.cos(), angles.sin(), *weights, scale=24**-0.5).shape
        torch.Size([1, 4, 12])
    """
    check_tensor("q", q)
    check_shape("q", q, "B", "H", "N+R")
    batch, heads, width = q.shape
    check_tensor("cos", cos, beside=q)
    check_shape("cos", cos, batch, "R/2")
    check_tensor("sin", sin, beside=q)
    check_shape("sin", sin, *cos.shape)
    check_tensor("norm_weight", norm_weight, beside=q)
    check_shape("norm_weight", norm_weight, "L")
    latent, rotary = norm_weight.shape[0], 2 * cos.shape[1]
    for name, size in (("cos", rotary), ("norm_weight", latent)):
        if size == 0:
            raise ValueError(f"{name}: expected at least one feature, got 0")
    if heads == 0 or width <= rotary:
        shape = format_shape(q.shape)
        raise ValueError(f"q: expected at least one head, of more than the {rotary} rotary features, got {shape}")
    check_like("kv", kv, q)
    check_shape("kv", kv, batch, latent + rotary)
    check_like("up_weight", up_weight, q)
    check_shape("up_weight", up_weight, "H*(N+V)", latent)
    if up_weight.shape[0] % heads or up_weight.shape[0] // heads <= width - rotary:
        wanted = f"the same number of rows for each of {heads} heads, and more than a key's {width - rotary}"
        raise ValueError(f"up_weight: expected {wanted}, got {up_weight.shape[0]} in all")
    _check_cache(pages, block_table, positions, kv)
    weights = (norm_weight, checked_float("eps", eps, 0.0), up_weight)
    options = {"scale": checked_float("scale", scale)}
    mark_written(pages)
    return _LATENT_STEP(backend, (q, kv, pages, block_table, positions, cos, sin, *weights), options)


def _check_cache(pages: Tensor, block_table: Tensor, positions: Tensor, kv: Tensor) -> None:
    check_like("pages", pages, kv)
    check_shape("pages", pages, "P", "T", kv.shape[1])
    check_writable("pages", pages)
    if pages.numel() == 0:
        raise ValueError("pages: expected room to write a token, got an empty tensor")
    check_tensor("block_table", block_table, INDICES, beside=kv)
    check_shape("block_table", block_table, kv.shape[0], "M")
    if block_table.shape[1] == 0:
        raise ValueError("block_table: expected at least one page for each row, got none")
    check_tensor("positions", positions, INDICES, beside=kv)
    check_shape("positions", positions, kv.shape[0])
