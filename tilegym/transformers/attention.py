"""The attention function registered with transformers."""

import sys
from typing import Any

import torch
from torch import Tensor

from tilegym import ops
from tilegym.transformers.masks import dense_mask, mask_options


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """The window comes with the mask, and not from `sliding_window=`, which some families leave out."""
    keys = key.shape[2]
    if attention_mask is not None:
        options = mask_options(attention_mask, query, keys, module.config)
    else:  # as for SDPA: one query sees every key, and more start at the first
        causal = module.is_causal if kwargs.get("is_causal") is None else kwargs["is_causal"]
        options = {"causal": causal, "q_offset": None if query.shape[2] in (1, keys) else 0}
    if (boundaries := kwargs.get("cu_seq_lens_k")) is not None:
        options["segment_ids"] = _documents(boundaries, query, keys)

    if dropout or kwargs.get("output_attentions", module.config.output_attentions):  # both need the whole matrix
        eager = sys.modules[type(getattr(module, "original", module)).__module__].eager_attention_forward
        mask = dense_mask(query, keys, **options)
        return eager(module, query, key, value, mask, dropout=dropout, scaling=scaling, softcap=softcap)
    return ops.attention(query, key, value, scale=scaling, softcap=softcap, **options).transpose(1, 2), None


def _documents(boundaries: Tensor, query: Tensor, keys: int) -> Tensor:
    """Each token's document, from the offsets that a padding-free collator sends along."""
    if query.shape[0] != 1 or query.shape[2] != keys:
        raise ValueError("cu_seq_lens_k: expected packed documents to come as one row, with no tokens in the cache")
    return torch.bucketize(torch.arange(keys, device=query.device), boundaries.to(query.device), right=True)[None]
