"""Multi-head latent attention (MLA), in which a score is the sum of two products: `q . k + qpe . kpe`."""

from typing import Any

import torch
from torch import Tensor

from tilegym._context_parallel import backend_for_attention, refuse_within_context_parallel
from tilegym._layout import empty_heads_like
from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.ops._attention import _check_heads
from tilegym.ops._checks import (
    INDICES,
    autocast,
    check_flag,
    check_like,
    check_shape,
    check_tensor,
    check_variants,
    checked_float,
    format_shape,
)
from tilegym.ops._gradients.mla import MLA_TRAINING, SPARSE_MLA_TRAINING

_MLA = get_op("mla")
_SPARSE_MLA = get_op("sparse_mla")
_MLA_DECODING = get_op("mla_decoding")


def _result(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return empty_heads_like(q, v.shape[3])


@built_in(
    _MLA,
    "Tensor q, Tensor k, Tensor v, Tensor qpe, Tensor kpe, bool is_causal, float scaling",
    _result,
    training=MLA_TRAINING,
)
def mla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qpe: Tensor,
    kpe: Tensor,
    is_causal: bool,
    scaling: float | None = None,
    *,
    backend: str | None = None,
    **variant: Any,
) -> Tensor:
    """Attention of q `[B,H,Sq,D]` over k `[B,Hkv,Sk,D]` and v `[B,Hkv,Sk,Dv]`; the result is `[B,H,Sq,Dv]`.

    Args:
        qpe: `[B,H,Sq,P]`, the queries' rotary features.
        kpe: `[B,1,Sk,P]`, the keys' rotary features, which all heads share.
        is_causal: query i sees no key after key i.
        scaling: multiplies `q . k + qpe . kpe`; by default `(D + P) ** -0.5`.
    """
    check_variants("mla", variant)
    q, k, v, qpe, kpe = autocast(q, k, v, qpe, kpe)
    _check_prefill(q, k, v, qpe, kpe, is_causal)
    scale = _checked_scale("scaling", scaling, q, qpe)
    return _MLA(backend_for_attention(backend), (q, k, v, qpe, kpe, is_causal, scale), {})


@built_in(
    _SPARSE_MLA,
    "Tensor q, Tensor k, Tensor v, Tensor indices, Tensor qpe, Tensor kpe, bool is_causal, float scaling",
    _result,
    training=SPARSE_MLA_TRAINING,
)
def sparse_mla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    qpe: Tensor,
    kpe: Tensor,
    is_causal: bool = True,
    scaling: float | None = None,
    *,
    backend: str | None = None,
    **variant: Any,
) -> Tensor:
    """`mla`, where a query sees only the keys that `indices` (`[B,Sq,Hkv,topk]`) lists for it and its KV head.

    An index outside 0..Sk-1 adds nothing, and a repeated one counts each time. A query that sees no key gives zeros.
    """
    check_variants("sparse_mla", variant)
    q, k, v, qpe, kpe = autocast(q, k, v, qpe, kpe)
    _check_prefill(q, k, v, qpe, kpe, is_causal)
    check_tensor("indices", indices, INDICES, beside=q)
    check_shape("indices", indices, q.shape[0], q.shape[2], k.shape[1], "topk")
    scale = _checked_scale("scaling", scaling, q, qpe)
    refuse_within_context_parallel("lists of keys")
    return _SPARSE_MLA(backend, (q, k, v, indices, qpe, kpe, is_causal, scale), {})


@built_in(
    _MLA_DECODING,
    "Tensor q, Tensor qpe, Tensor kv, Tensor kpe, float sm_scale",
    lambda q, *_: (q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)),
)
def mla_decoding(
    q: Tensor,
    qpe: Tensor,
    kv: Tensor,
    kpe: Tensor,
    sm_scale: float | None = None,
    transpose: bool = True,
    *,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """One query per row, q `[B,H,D]` and qpe `[B,H,P]`, on the cached latents kv `[B,Sk,D]` and kpe `[B,Sk,P]`.

    `kv` is both key and value, for all heads. `sm_scale` is `mla`'s `scaling`. Returns the result `[B,H,D]`, and the
    logarithm **to base 2** of each softmax's denominator, fp32 `[B,H]`.
    """
    q, qpe, kv, kpe = autocast(q, qpe, kv, kpe)
    check_tensor("q", q)
    check_shape("q", q, "B", "H", "D")
    if 0 in q.shape[1:]:
        raise ValueError(f"q: expected at least one head and one feature, got shape {format_shape(q.shape)}")
    check_like("kv", kv, q)
    check_shape("kv", kv, q.shape[0], "Sk", q.shape[2])
    _check_rotary(q, qpe, kpe, *kv.shape[:2])
    return _MLA_DECODING(backend, (q, qpe, kv, kpe, _checked_scale("sm_scale", sm_scale, q, qpe)), {})


def _check_prefill(q: Tensor, k: Tensor, v: Tensor, qpe: Tensor, kpe: Tensor, is_causal: bool) -> None:
    check_tensor("q", q)
    check_shape("q", q, "B", "H", "Sq", "D")
    check_like("k", k, q)
    check_shape("k", k, q.shape[0], "Hkv", "Sk", q.shape[3])
    _check_heads(q, k, v)
    _check_rotary(q, qpe, kpe, q.shape[0], 1, k.shape[2])
    check_flag("is_causal", is_causal)


def _check_rotary(q: Tensor, qpe: Tensor, kpe: Tensor, *keys: int) -> None:
    check_like("qpe", qpe, q)
    check_shape("qpe", qpe, *q.shape[:-1], "P")
    if qpe.shape[-1] == 0:
        raise ValueError("qpe: expected at least one feature, got 0")
    check_like("kpe", kpe, q)
    check_shape("kpe", kpe, *keys, qpe.shape[-1])


def _checked_scale(name: str, scale: float | None, q: Tensor, qpe: Tensor) -> float:
    return (q.shape[-1] + qpe.shape[-1]) ** -0.5 if scale is None else checked_float(name, scale)
