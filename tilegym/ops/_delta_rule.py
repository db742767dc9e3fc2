"""The gated delta rule, the linear attention of Qwen3.5.

An implementation may return the final state whether or not `output_final_state` asks for it.
"""

from typing import Any

import torch
from torch import Tensor

from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.ops._checks import (
    autocast,
    check_documents,
    check_flag,
    check_int,
    check_like,
    check_shape,
    check_tensor,
    check_variants_and_extras,
    format_shape,
)
from tilegym.ops._gradients.delta_rule import CHUNK_GATED_DELTA_RULE_TRAINING

_CHUNK = get_op("chunk_gated_delta_rule")
_RECURRENT = get_op("recurrent_gated_delta_rule")

_INPUTS = "Tensor query, Tensor key, Tensor value, Tensor g, Tensor beta"
_CHOICES = "Tensor? initial_state, bool output_final_state, bool use_qk_l2norm_in_kernel"


def _results(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    batch, _tokens, heads, width = value.shape
    return value.new_empty(value.shape), value.new_empty((batch, heads, key.shape[3], width), dtype=torch.float32)


@built_in(_RECURRENT, f"{_INPUTS}, {_CHOICES}", _results)
def recurrent_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    backend: str | None = None,
    **variant: Any,
) -> tuple[Tensor, Tensor | None]:
    """For each token in turn: `S *= exp(g)`, `S += outer(k, beta * (v - k @ S))`, `o = q @ S / sqrt(K)`.

    It is for decoding, and computes in fp32 throughout. It has no backward kernel.

    Args:
        query, key: `[B,T,H,K]`, in one float dtype.
        value: `[B,T,Hv,V]` in that dtype. H divides Hv, and value head h uses head `h // (Hv / H)`.
        g, beta: `[B,T,Hv]`, in any float dtype.
        initial_state: S before the first token, `[B,Hv,K,V]`; by default zeros. It is not changed.
        use_qk_l2norm_in_kernel: q and k are first multiplied by `rsqrt(sum(x * x) + 1e-6)`.

    Returns:
        o, `[B,T,Hv,V]` in query's dtype; and the last S in fp32 if `output_final_state`, or else None.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape.

    Example:
        >>> (q, k, v), g, beta = torch.randn(3, 1, 5, 2, 16), -torch.rand(1, 5, 2), torch.rand(1, 5, 2)
        >>> o, state = ops.recurrent_gated_delta_rule(q, k, v, g, beta, output_final_state=True)
        >>> o.shape, state.shape
        (torch.Size([1, 5, 2, 16]), torch.Size([1, 2, 16, 16]))
    """
    check_variants_and_extras("recurrent_gated_delta_rule", variant)
    inputs = (*autocast(query, key, value), g, beta)
    choices = (initial_state, output_final_state, use_qk_l2norm_in_kernel)
    _check(*inputs, *choices)
    out, state = _RECURRENT(backend, (*inputs, *choices), {})
    return out, state if output_final_state else None


@built_in(
    _CHUNK,
    f"{_INPUTS}, SymInt chunk_size, {_CHOICES}, Tensor? seq_idx",
    _results,
    training=CHUNK_GATED_DELTA_RULE_TRAINING,
)
def chunk_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    seq_idx: Tensor | None = None,
    backend: str | None = None,
    **variant: Any,
) -> tuple[Tensor, Tensor | None]:
    """`recurrent_gated_delta_rule` by matrix products over chunks of tokens, for prefill and training.

    All its inputs get gradients, through o and through the final state. It keeps only its inputs for them.

    Args:
        query, key: `[B,T,H,K]`, in one float dtype.
        value: `[B,T,Hv,V]` in that dtype. H divides Hv, and value head h uses head `h // (Hv / H)`.
        g, beta: `[B,T,Hv]`, in any float dtype.
        chunk_size: need not divide T. It changes the result by rounding at most, and a kernel picks its own.
        initial_state: S before the first token, `[B,Hv,K,V]`; by default zeros. It is not changed.
        use_qk_l2norm_in_kernel: q and k are first multiplied by `rsqrt(sum(x * x) + 1e-6)`.
        seq_idx: `[B,T]`, int32 or int64, for packed documents. S is cleared wherever the number changes, which may be
            anywhere in a chunk and costs no further launch. `initial_state` counts as number 0, and the last S is the
            last document's.

    Returns:
        o, `[B,T,Hv,V]` in query's dtype; and the last S in fp32 if `output_final_state`, or else None.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape.

    Example:
        >>> q, k, v = torch.randn(3, 1, 5, 2, 16)
        >>> g, beta, documents = -torch.rand(1, 5, 2), torch.rand(1, 5, 2), torch.tensor([[0, 0, 0, 1, 1]])
        >>> o, _ = ops.chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=True, seq_idx=documents)
    """
    check_variants_and_extras("chunk_gated_delta_rule", variant)
    inputs = (*autocast(query, key, value), g, beta)
    choices = (initial_state, output_final_state, use_qk_l2norm_in_kernel)
    _check(*inputs, *choices)
    check_int("chunk_size", chunk_size, 1)
    check_documents(seq_idx, query, *query.shape[:2])
    out, state = _CHUNK(backend, (*inputs, chunk_size, *choices), {"seq_idx": seq_idx})
    return out, state if output_final_state else None


def _check(*arguments: Any) -> None:
    query, key, value, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel = arguments
    check_tensor("query", query)
    check_shape("query", query, "B", "T", "H", "K")
    batch, tokens, key_heads, features = query.shape
    if key_heads == 0 or features == 0:
        raise ValueError(f"query: expected at least one head and one feature, got {format_shape(query.shape)}")
    check_like("key", key, query)
    check_shape("key", key, *query.shape)
    check_like("value", value, query)
    check_shape("value", value, batch, tokens, "Hv", "V")
    heads, width = value.shape[2:]
    if heads % key_heads:
        raise ValueError(f"value: expected a multiple of the query's {key_heads} heads, got {heads}")
    for name, per_token in (("g", g), ("beta", beta)):
        check_tensor(name, per_token, beside=query)
        check_shape(name, per_token, batch, tokens, heads)
    if initial_state is not None:
        check_tensor("initial_state", initial_state, beside=query)
        check_shape("initial_state", initial_state, batch, heads, features, width)
    check_flag("output_final_state", output_final_state)
    check_flag("use_qk_l2norm_in_kernel", use_qk_l2norm_in_kernel)
