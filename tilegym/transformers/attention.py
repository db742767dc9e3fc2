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
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """The window comes with the mask, and not from `sliding_window=`, which some families leave out."""
    keys = key.shape[2]
    has_last_queries = getattr(module, "is_kv_shared_layer", False)  # Gemma 4 runs those only where logits are wanted
    if attention_mask is not None:
        options = mask_options(attention_mask, query, keys, module.config, has_last_queries)
    else:  # as for SDPA: one query sees every key, and more start at the first
        causal = module.is_causal if kwargs.get("is_causal") is None else kwargs["is_causal"]
        options = {"causal": causal, "q_offset": None if has_last_queries or query.shape[2] in (1, keys) else 0}
    if (documents := _documents(kwargs, query, keys, has_last_queries)) is not None:
        options["segment_ids"] = documents

    if dropout or kwargs.get("output_attentions", module.config.output_attentions):  # both need the whole matrix
        eager = sys.modules[type(getattr(module, "original", module)).__module__].eager_attention_forward
        mask = dense_mask(query, keys, **options)
        return eager(module, query, key, value, mask, dropout=dropout, scaling=scaling, softcap=softcap)
    heads = ops.attention(query, key, value, scale=scaling, softcap=softcap, sinks=s_aux, **options)
    return heads.transpose(1, 2), None


def _documents(call: dict[str, Any], query: Tensor, keys: int, has_last_queries: bool) -> Tensor | None:
    """Each token's document, from what a padding-free collator sends along."""
    boundaries, numbers = call.get("cu_seq_lens_k"), call.get("seq_idx")
    if boundaries is None and numbers is None:
        return None
    if query.shape[0] != 1 or (query.shape[2] != keys and not has_last_queries):
        name = "seq_idx" if boundaries is None else "cu_seq_lens_k"
        raise ValueError(f"{name}: expected packed documents to come as one row, with no tokens in the cache")
    if boundaries is None:
        return numbers
    return torch.bucketize(torch.arange(keys, device=query.device), boundaries.to(query.device), right=True)[None]
