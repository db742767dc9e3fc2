"""Qwen3.5's GatedDeltaNet for one new token per sequence, from its convolution to its output projection."""

import torch
from torch import Tensor

from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.ops._checks import (
    check_like,
    check_shape,
    check_slots,
    check_tensor,
    check_writable,
    checked_float,
    format_shape,
)
from tilegym.ops._out import mark_written

_DELTA_RULE_STEP = get_op("gated_delta_rule_step")


@built_in(
    _DELTA_RULE_STEP,
    "Tensor q, Tensor k, Tensor v, Tensor a, Tensor b, Tensor z, Tensor(a!) states, Tensor sources, Tensor targets, "
    "Tensor a_log, Tensor dt_bias, Tensor norm_weight, float eps",
    lambda q, k, v, *_: v.new_empty(v.shape),
)
def gated_delta_rule_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    z: Tensor,
    states: Tensor,
    sources: Tensor,
    targets: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    eps: float,
    *,
    backend: str | None = None,
) -> Tensor:
    """One token per row through the gated delta rule and the gated RMSNorm after it. **It writes the new states.**

    For each value head, with q and k first multiplied by `rsqrt(sum(x * x) + 1e-6)`:

        S = exp(-exp(a_log) * softplus(a + dt_bias)) * S
        S = S + outer(k, sigmoid(b) * (v - k @ S))
        result = rms_norm(q @ S / sqrt(K), norm_weight, eps) * silu(z)

    That is all of Qwen3.5's layer between its convolution and its output projection, and nothing is rounded before the
    result. It replays in a CUDA graph. It has no backward kernel. Under `torch.compile` the `pytorch` backend serves
    it, so that the compiler sees the write.

    Args:
        q: `[B,H,K]`, like k.
        v: `[B,Hv,V]` in q's dtype, like z. Value head h uses head `h // (Hv / H)` of q and k.
        a: `[B,Hv]` in q's dtype, like b.
        states: `[S,Hv,K,V]` in fp32. Beside a float64 q it may be float64 too.
        sources: `[B]`, int32 or int64: the slot that each row reads. One out of range, such as -1, gives zeros. Several
            rows may share a source.
        targets: `[B]`: the slot that each row writes. One out of range writes nothing. No other row may read or write a
            row's target, but the row itself may read it.
        a_log: `[Hv]` in any float dtype, like `dt_bias`.
        norm_weight: `[V]` in any float dtype.

    Returns:
        `[B,Hv,V]` in q's dtype.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or `eps` is negative.

    Example:
        >>> (q, k, v, z), (a, b) = torch.randn(4, 1, 2, 16), torch.randn(2, 1, 2)
        >>> states, fresh, slot = torch.empty(3, 2, 16, 16), torch.tensor([-1]), torch.tensor([2])
        >>> weights = torch.zeros(2), torch.ones(2), torch.ones(16)
        >>> ops.gated_delta_rule_step(q, k, v, a, b, z, states, fresh, slot, *weights, 1e-6).shape
        torch.Size([1, 2, 16])
    """
    check_tensor("q", q)
    check_shape("q", q, "B", "H", "K")
    batch, key_heads, features = q.shape
    if key_heads == 0 or features == 0:
        raise ValueError(f"q: expected at least one head and one feature, got {format_shape(q.shape)}")
    check_like("v", v, q)
    check_shape("v", v, batch, "Hv", "V")
    heads, width = v.shape[1:]
    if heads % key_heads:
        raise ValueError(f"v: expected a multiple of q's {key_heads} heads, got {heads}")
    for name, x, shape in (("k", k, q.shape), ("a", a, v.shape[:2]), ("b", b, v.shape[:2]), ("z", z, v.shape)):
        check_like(name, x, q)
        check_shape(name, x, *shape)
    check_tensor("states", states, frozenset((torch.float32, torch.promote_types(q.dtype, torch.float32))), beside=q)
    check_shape("states", states, "S", heads, features, width)
    check_writable("states", states)
    check_slots(sources, targets, q)
    for name, x, size in (("a_log", a_log, heads), ("dt_bias", dt_bias, heads), ("norm_weight", norm_weight, width)):
        check_tensor(name, x, beside=q)
        check_shape(name, x, size)
    weights = (a_log, dt_bias, norm_weight, checked_float("eps", eps, 0.0))
    mark_written(states)
    return _DELTA_RULE_STEP(backend, (q, k, v, a, b, z, states, sources, targets, *weights), {})
