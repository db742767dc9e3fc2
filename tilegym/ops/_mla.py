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
    """Multi-head latent attention for prefill and training, in which a score is `scaling * (q . k + qpe . kpe)`.

    Args:
        q: `[B,H,Sq,D]`, in any float dtype. All the other tensors have that dtype.
        k, v: `[B,Hkv,Sk,D]` and `[B,Hkv,Sk,Dv]`, where Hkv divides H.
        qpe: `[B,H,Sq,P]`, the queries' rotary features.
        kpe: `[B,1,Sk,P]`, the keys' rotary features, which all heads share.
        is_causal: query i sees keys 0 to i. The first query lines up with the first key, unlike in `attention`.
        scaling: by default `(D + P) ** -0.5`.

    Returns:
        `[B,H,Sq,Dv]` in q's dtype.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape.

    Example:
        >>> (q, k, v), qpe, kpe = torch.randn(3, 1, 4, 10, 32), torch.randn(1, 4, 10, 16), torch.randn(1, 1, 10, 16)
        >>> ops.mla(q, k, v, qpe, kpe, is_causal=True).shape
        torch.Size([1, 4, 10, 32])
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
    """`mla`, where a query sees only the keys that are listed for it and its KV head.

    The backward pass sorts the lists by key, so its gradients repeat bit for bit. It takes the queries in runs, each
    with up to 2^27 elements of scratch for the listed keys' gradients.

    Args:
        q, k, v, qpe, kpe, scaling: as in `mla`. If k and v are the same tensor, it is read once. A key that no query
            sees may be NaN.
        indices: `[B,Sq,Hkv,topk]`, int32 or int64, in any order. An index outside 0..Sk-1 adds nothing, so -1 can pad a
            list. A repeated one counts each time.
        is_causal: an index past the query's own number adds nothing.

    Returns:
        `[B,H,Sq,Dv]` in q's dtype. A query that sees no key gives zeros.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape.
        NotImplementedError: within torch's `context_parallel`.

    Example:
        >>> (q, k, v), qpe, kpe = torch.randn(3, 1, 1, 2, 32), torch.randn(1, 1, 2, 16), torch.randn(1, 1, 2, 16)
        >>> own_key = torch.tensor([[0, -1], [1, -1]]).view(1, 2, 1, 2)
        >>> torch.allclose(ops.sparse_mla(q, k, v, own_key, qpe, kpe), v)
        True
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
    """Latent attention of one query per row, over every key of a cache of latents.

    For a small batch, it splits the keys among blocks by itself. It has no backward kernel.

    Args:
        q, qpe: `[B,H,D]` and `[B,H,P]`, in one float dtype.
        kv, kpe: `[B,Sk,D]` and `[B,Sk,P]` in that dtype, which may be views of one cache. `kv` is both key and value,
            for all heads.
        sm_scale: multiplies `q . kv + qpe . kpe`; by default `(D + P) ** -0.5`.
        transpose: NVIDIA's, with no effect.

    Returns:
        `[B,H,D]` in q's dtype; and the logarithm **to base 2** of each softmax's denominator, fp32 `[B,H]`. That is
        `attention`'s LSE over ln 2.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape.

    Example:
        >>> kv, kpe = torch.randn(1, 8, 48).split((32, 16), -1)
        >>> out, lse = ops.mla_decoding(torch.zeros(1, 2, 32), torch.zeros(1, 2, 16), kv, kpe)
        >>> out.shape, lse  # 8 equal scores
        (torch.Size([1, 2, 32]), tensor([[3., 3.]]))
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
