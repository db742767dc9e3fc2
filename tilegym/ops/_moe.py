"""The experts of a mixture-of-experts layer."""

from typing import Any

import torch
from torch import Tensor

from tilegym._layout import SCALE_BLOCK
from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.ops._buckets import Buckets, Sizes
from tilegym.ops._checks import (
    INDICES,
    autocast,
    check_activation,
    check_flag,
    check_like,
    check_shape,
    check_tensor,
    checked_float,
)
from tilegym.ops._gradients.moe import FUSED_MOE_TRAINING

_FUSED_MOE = get_op("fused_moe")


def _sizes(x: Tensor, w1: Tensor, w2: Tensor, *_: Any, **__: Any) -> Sizes:
    return Sizes((x.shape[0],), tuple(w2.shape), (x, w1, w2))


@built_in(
    _FUSED_MOE,
    "Tensor hidden_states, Tensor w1, Tensor w2, Tensor topk_weights, Tensor topk_ids, str activation, "
    "Tensor? w1_bias, Tensor? w2_bias, bool interleaved, float? limit, float alpha, float up_offset, "
    "Tensor? w1_scale, Tensor? w2_scale",
    lambda hidden_states, *_, **__: hidden_states.new_empty(hidden_states.shape),
    training=FUSED_MOE_TRAINING,
    buckets=Buckets(_sizes),
)
def fused_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: str = "silu",
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    interleaved: bool = False,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Send each token through the gated MLPs of its experts, and sum their weighted results.

    Args:
        hidden_states: `[T,H]`, in any float dtype.
        w1, w2: `[E,2I,H]` with the gate's rows first, and `[E,H,I]`, in that dtype. Transposed views are read in place.
        topk_weights, topk_ids: `[T,K]`, floats and int32 or int64. An id outside 0..E-1 adds nothing, as expert
            parallelism needs.
        topk_ids: `[T,K]`, like `topk_weights`. An id outside 0..E-1 adds nothing.
        activation: "silu", "gelu" or "gelu_tanh".
        w1_bias, w2_bias: `[E,2I]` and `[E,H]`. The second is added before the routing weight applies.
        interleaved: gate and up alternate along the rows of w1 and its bias, gate first.
        limit: clamps gate from above, and up on both sides.
        alpha: makes the activation `gate * sigmoid(alpha * gate)`; only with "silu".
        up_offset: added to up after its clamp.
        w1_scale, w2_scale: for weights in float8_e4m3fn, a factor for each 128x128 block:
            `[E,ceil(2I/128),ceil(H/128)]` and `[E,ceil(H/128),ceil(I/128)]`. Checkpoints call them `weight_scale_inv`.
            The input of each product then goes through `per_token_group_quant_fp8`, in groups of 128.

    Returns:
        `[T,H]` in the hidden states' dtype.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or float8 weights lack their
            scales.

    Example:
        >>> x, w1, w2 = torch.randn(5, 64), torch.randn(8, 2 * 32, 64), torch.randn(8, 64, 32)
        >>> routing = ops.topk_router(torch.randn(5, 8), 2, normalize=True)
        >>> ops.fused_moe(x, w1, w2, *routing).shape
        torch.Size([5, 64])
    """
    hidden_states, w1, w2, w1_bias, w2_bias = autocast(hidden_states, w1, w2, w1_bias, w2_bias)
    check_tensor("hidden_states", hidden_states)
    check_shape("hidden_states", hidden_states, "T", "H")
    hidden = hidden_states.shape[1]
    is_scaled = w1_scale is not None or w2_scale is not None
    _check_dtype("w1", w1, hidden_states, is_scaled)
    check_shape("w1", w1, "E", "2I", hidden)
    if w1.shape[1] % 2:
        raise ValueError(f"w1: expected an even number of rows per expert (gate, then up), got {w1.shape[1]}")
    _check_dtype("w2", w2, hidden_states, is_scaled)
    check_shape("w2", w2, w1.shape[0], hidden, w1.shape[1] // 2)
    check_routing(hidden_states, topk_weights, topk_ids)
    for name, bias, weights in (("w1_bias", w1_bias, w1), ("w2_bias", w2_bias, w2)):
        if bias is not None:
            check_like(name, bias, hidden_states)
            check_shape(name, bias, *weights.shape[:2])
    if is_scaled:
        check_block_scales("w1_scale", w1_scale, w1)
        check_block_scales("w2_scale", w2_scale, w2)
    options = checked_gate(activation, interleaved, limit, alpha, up_offset)
    options |= {"w1_bias": w1_bias, "w2_bias": w2_bias, "w1_scale": w1_scale, "w2_scale": w2_scale}
    return _FUSED_MOE(backend, (hidden_states, w1, w2, topk_weights, topk_ids), options)


def check_routing(x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> None:
    check_tensor("topk_weights", topk_weights, beside=x)
    check_shape("topk_weights", topk_weights, x.shape[0], "K")
    check_tensor("topk_ids", topk_ids, INDICES, beside=x)
    check_shape("topk_ids", topk_ids, *topk_weights.shape)


def checked_gate(
    activation: str, interleaved: bool, limit: float | None, alpha: float, up_offset: float
) -> dict[str, Any]:
    check_activation(activation)
    check_flag("interleaved", interleaved)
    if checked_float("alpha", alpha) != 1 and activation != "silu":
        raise ValueError(f"alpha: expected 1 with the activation {activation!r}, as it applies to silu; got {alpha}")
    return {
        "activation": activation,
        "interleaved": interleaved,
        "limit": None if limit is None else checked_float("limit", limit, 0.0),
        "alpha": float(alpha),
        "up_offset": checked_float("up_offset", up_offset),
    }


def check_block_scales(name: str, scales: Tensor | None, weights: Tensor) -> None:
    """`scales` has a float for each block of `weights` `[E,N,K]`."""
    if scales is None:
        raise TypeError(f"{name}: expected a tensor, as float8 weights need scales, got None")
    check_tensor(name, scales, beside=weights)
    blocks = [(size + SCALE_BLOCK - 1) // SCALE_BLOCK for size in weights.shape[1:]]
    check_shape(name, scales, weights.shape[0], *blocks)


def _check_dtype(name: str, weights: Tensor, x: Tensor, is_scaled: bool) -> None:
    """float64 can stand in for float8, so that a result has an exact one to be compared with."""
    if is_scaled:
        check_tensor(name, weights, frozenset({torch.float8_e4m3fn} | ({x.dtype} & {torch.float64})), beside=x)
    elif isinstance(weights, Tensor) and weights.dtype == torch.float8_e4m3fn:
        raise TypeError(f"{name}_scale: expected a tensor, as float8 weights need scales, got None")
    else:
        check_like(name, weights, x)
