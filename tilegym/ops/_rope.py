"""Rotary position embedding."""

from typing import Any

from torch import Tensor

from tilegym._layout import empty_heads_like
from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.backend.tracing import run_while_tracing
from tilegym.logger import warn_once
from tilegym.ops._buckets import Buckets, head_sizes
from tilegym.ops._checks import check_flag, check_int, check_like, check_shape, check_tensor
from tilegym.ops._gradients.rope import ROPE_TRAINING

_ROPE = get_op("rope")


def _results(q: Tensor, k: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    return empty_heads_like(q, q.shape[3]), empty_heads_like(k, k.shape[3])


@run_while_tracing
def _warn_of_half_width() -> None:
    warn_once(
        "rope: cos and sin have half the width of a head, so only the first half of its features rotate. "
        "To rotate all, pass rotary_dim=q.shape[-1]; to keep this without a warning, rotary_dim=cos.shape[-1]"
    )


@built_in(
    _ROPE,
    "Tensor q, Tensor k, Tensor cos, Tensor sin, SymInt? rotary_dim, bool interleaved",
    _results,
    training=ROPE_TRAINING,
    buckets=Buckets(head_sizes),
)
def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Rotary position embedding. **With tables of half the head's width, say which of two things you mean:**

        rope(q, k, cos, sin, rotary_dim=D)       # a column for each pair, as in flash-attn: all D features rotate
        rope(q, k, cos, sin, rotary_dim=D // 2)  # halves repeated, as in transformers: only the first D/2 rotate

    With no `rotary_dim`, such tables mean the second, and a warning is logged once.

    Args:
        q, k: `[B,Hq,S,D]` and `[B,Hkv,S,D]`, in one float dtype.
        cos: `[B or 1,S,R]` with its halves repeated, or `[B or 1,S,R/2]` if `rotary_dim` is given. Likewise `sin`.
        rotary_dim: R, how many leading features rotate; the rest pass through. By default the tables' width.
        interleaved: angle j rotates features 2j and 2j + 1, and not j and j + R/2.

    Returns:
        The rotated q and k, as new tensors of their shapes and dtype.

    Raises:
        ValueError: R is odd or more than D, the tables are neither R nor R/2 wide, or another shape is wrong.
        TypeError: an argument has another type or dtype.

    Example:
        >>> q, k = torch.randn(2, 1, 8, 16, 64)
        >>> angles = torch.arange(16)[None, :, None] * 10000 ** -(torch.arange(32) / 32)
        >>> q, k = ops.rope(q, k, angles.cos(), angles.sin(), rotary_dim=64)
    """
    check_tensor("q", q)
    check_shape("q", q, "B", "Hq", "S", "D")
    batch, _, tokens, features = q.shape
    check_like("k", k, q)
    check_shape("k", k, batch, "Hkv", tokens, features)
    check_tensor("cos", cos, beside=q)
    check_shape("cos", cos, 1 if cos.ndim == 3 and cos.shape[0] == 1 else batch, tokens, "R")
    check_tensor("sin", sin, beside=q)
    check_shape("sin", sin, *cos.shape)
    check_flag("interleaved", interleaved)
    width = cos.shape[2]
    if rotary_dim is None:
        if width % 2 or not 2 <= width <= features:
            raise ValueError(f"cos: expected an even width from 2 to the head dim {features}, got {width}")
        if 2 * width == features:
            _warn_of_half_width()
    else:
        check_int("rotary_dim", rotary_dim, 2, features)
        if rotary_dim % 2:
            raise ValueError(f"rotary_dim: expected an even number, got {rotary_dim}")
        if width not in (rotary_dim, rotary_dim // 2):
            raise ValueError(f"cos: expected a width of rotary_dim = {rotary_dim} or half of it, got {width}")
    return _ROPE(backend, (q, k, cos, sin), {"rotary_dim": rotary_dim, "interleaved": interleaved})
