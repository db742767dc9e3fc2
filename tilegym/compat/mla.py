"""NVIDIA's further names for latent attention."""

from typing import Any

from torch import Tensor

from tilegym import ops
from tilegym.compat._spelling import spelling_of


@spelling_of("mla_decoding")
def mla_decoding_split_kv(
    q: Tensor,
    qpe: Tensor,
    kv: Tensor,
    kpe: Tensor,
    sm_scale: float | None = None,
    kv_len_per_split: int | None = None,
    *,
    backend: str | None = None,
) -> Tensor:
    """`mla_decoding` without the LSE. That op splits the keys by itself, wherever it pays, whatever is asked."""
    return ops.mla_decoding(q, qpe, kv, kpe, sm_scale, backend=backend)[0]


@spelling_of("mla")
def mla_interface(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qpe: Tensor,
    kpe: Tensor,
    is_causal: bool,
    scaling: float | None = None,
    kernel_configs: dict[str, Any] | None = None,
    backend: str | None = None,
) -> Tensor:
    """`mla`. `kernel_configs` has no effect."""
    return ops.mla(q, k, v, qpe, kpe, is_causal, scaling, backend=backend)


@spelling_of("mla_decoding_split_kv")
def mla_decoding_interface(
    q: Tensor, qpe: Tensor, kv: Tensor, kpe: Tensor, sm_scale: float | None, transpose: bool, backend: str | None = None
) -> Tensor:
    """`mla_decoding_split_kv`. `transpose` has no effect."""
    return mla_decoding_split_kv(q, qpe, kv, kpe, sm_scale, backend=backend)
