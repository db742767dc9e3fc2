"""Which of a call's tokens belong to which packed document.

The answer travels to the layers as transformers' `seq_idx`: `[B,S]`, a number for each new token. Tokens that are in
the cache count as document 0.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache
from transformers.utils.import_utils import is_tracing

from tilegym._context_parallel import is_context_parallel
from tilegym.backend.tracing import is_traced

CACHED = "tilegym_cached"  # the keyword that tells attention how many tokens came before this call
SEARCHED = "tilegym_searched"  # under flash attention, the one that says that the decoder looks for documents


def documents_keywords(decoder: Any, call: dict[str, Any], is_recurrent: bool) -> dict[str, Any]:
    """What to add to this call of the decoder's `forward`. Nothing, if each row is known to be one document."""
    tokens = call.get("inputs_embeds") if call.get("input_ids") is None else call["input_ids"]
    if not isinstance(tokens, Tensor) or tokens.ndim < 2:
        return {}
    cache = call.get("past_key_values") if call.get("cache") is None else call["cache"]
    if cache is not None and not isinstance(cache, Cache):  # continuous batching probes the model with a dummy
        return {}
    documents = given_documents(call, tokens.shape[0], tokens.shape[1], tokens.device)
    if documents is None and (call.get("position_ids") is None or tokens.shape[1] == 1):
        return {}
    cached = 0 if cache is None else cache.get_seq_length() + 0  # a copy: a static cache's counter moves on
    if documents is None:
        has_cache = cache is not None or _makes_a_cache(decoder, call)
        starts = _starts(call, tokens, cached, has_cache, is_recurrent)
        if starts is None:
            return {}
        if is_traced() or is_tracing(starts) or starts.is_meta:
            if is_context_parallel():  # where even one document in a row, given as such, would be refused
                return {}
        elif not starts.any():
            return {}
        documents = starts.cumsum(1, dtype=torch.int32)
    return {"seq_idx": documents, CACHED: cached}


def given_documents(call: dict[str, Any], batch: int, length: int, device: torch.device) -> Tensor | None:
    """From what a padding-free collator sends along. Its offsets run over the flattened rows."""
    if (numbers := call.get("seq_idx")) is not None:
        if numbers.shape[-1] != length or numbers.shape[:-1] not in ((batch,), (1,)):
            raise ValueError(f"seq_idx: expected shape [{batch}, {length}], got {list(numbers.shape)}")
        return numbers.to(device).expand(batch, -1)
    offsets = call.get("cu_seq_lens_k") if call.get("cu_seq_lens_q") is None else call["cu_seq_lens_q"]
    if offsets is None:
        return None
    places = torch.arange(batch * length, device=device).view(batch, length)
    numbers = torch.bucketize(places, offsets.to(device), right=True, out_int32=True)
    return numbers - numbers[:, :1]


def documents_as_in_flash_attention(call: dict[str, Any], batch: int, length: int) -> Tensor | None:
    """It gets no mask for a single packed row, and starts a document wherever the position is at its lowest."""
    positions = call.get("position_ids")
    if SEARCHED in call or batch != 1 or length == 1 or positions is None or positions.shape != (1, length):
        return None
    documents = (positions == positions.min()).cumsum(1, dtype=torch.int32)
    is_known = not (is_traced() or is_tracing(documents) or documents.is_meta)
    return None if is_known and documents[0, 0] == documents[0, -1] else documents


def _starts(call: dict[str, Any], tokens: Tensor, cached: Any, has_cache: bool, is_recurrent: bool) -> Tensor | None:
    """Whether each token starts a document, other than the first of its row."""
    (batch, length), mask = tokens.shape[:2], call.get("attention_mask")
    positions = call["position_ids"].to(tokens.device)
    if positions.ndim == 3 and positions.shape[0] == 4:  # the text's, and then three axes for images
        positions = positions[0]
    if positions.shape[-1] != length:
        return None
    if mask is None and not has_cache and positions.ndim == 2 and not is_context_parallel():
        # Here transformers' own masks end a document at any jump.
        return (positions.diff(prepend=positions[:, :1] - 1) != 1).expand(batch, -1)
    # Flash attention counts a single row's documents from its lowest position, which need not be 0.
    is_flash_row = SEARCHED in call and positions.shape == (batch, length) and batch == 1
    zero = positions.min().clamp(min=0) * (cached == 0) if is_flash_row else 0
    is_zero = ((positions == 0).all(0) if positions.ndim == 3 else positions == zero).expand(batch, -1)
    places = torch.arange(length, device=tokens.device) + cached
    if mask is None:
        return is_zero & (places > 0)
    if not isinstance(mask, Tensor):
        return None
    if mask.ndim == 2:
        is_real = mask.to(tokens.device) != 0
        return is_zero & _follows_a_real_token(is_real)[:, places.clamp(max=mask.shape[1] - 1)]
    if not is_recurrent or mask.shape[2:] != (length, length):
        return None
    # A caller's 4D mask says all about attention. A recurrence, which cannot read it, restarts where it does.
    visible = (mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min / 2)[:, 0].to(tokens.device)
    sees_previous = visible.roll(1, 2).diagonal(0, 1, 2)
    return is_zero & ~sees_previous & _follows_a_real_token(visible.diagonal(0, 1, 2))


def _follows_a_real_token(is_real: Tensor) -> Tensor:
    """And is no padding itself."""
    return is_real & (is_real.cumsum(1) > 1)


def _makes_a_cache(decoder: Any, call: dict[str, Any]) -> bool:
    wanted = getattr(decoder.config, "use_cache", False)
    is_checkpointed = decoder.training and getattr(decoder, "gradient_checkpointing", False)
    return (wanted if call.get("use_cache") is None else call["use_cache"]) and not is_checkpointed
