"""transformers' attention masks as options of `ops.attention`, in memory that grows linearly with length.

transformers describes a mask as a tree of closures. Causality, a sliding window, padding and packed documents are
recognised and packed into a compact int32 tensor, `[B, 1 + sliding + 2 * packed, 1, _HEADER + keys]`: only a 4D tensor
passes through `generate` untouched. Its header holds where the queries start and end among the keys. Then comes each
key's document if packed, or else whether it is kept. Any other mask, such as Gemma's image blocks, is built densely.

Only a patched model's own code is given these. A caller who builds a mask from its config gets the stock one.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from tilegym._context_parallel import is_context_parallel
from tilegym.transformers.rebinding import FromStock, replace_globals

EAGER = (None, "eager")
MASKS_SAY_ALL = (*EAGER, "sdpa")  # flash attention finds its window and its documents in the keywords

_NAME = "tilegym"
_HEADER = 4  # keeps the keys' part aligned to 16 bytes
_CAUSAL_BUILDERS = ("create_causal_mask", "create_sliding_window_causal_mask", "create_masks_for_generate")
_OTHER_BUILDERS = (
    "create_bidirectional_mask",
    "create_bidirectional_sliding_window_mask",
    "create_masks_for_vision_model",
)
_OVERLAYS = ("or_mask_function", "and_mask_function", "block_sequence_ids")


class MaskConfig:
    """A config as transformers' mask builders are shown it, so that they call `build_mask`.

    `is_plain` says that the mask is causal, with at most a sliding window, padding and packed documents.
    """

    _attn_implementation = _NAME

    def __init__(self, config: Any, is_plain: bool) -> None:
        self.config, self.is_plain = config, is_plain

    def __getattr__(self, name: str) -> Any:
        return getattr(self.config, name)

    def get_text_config(self, *args: Any, **kwargs: Any) -> "MaskConfig":
        return MaskConfig(self.config.get_text_config(*args, **kwargs), self.is_plain)


def _with_our_config(is_causal: bool, create: Callable[..., Any]) -> Callable[..., Any]:
    def create_ours(config: Any, *args: Any, **kwargs: Any) -> Any:
        has_overlay = len(args) > 0 or any(kwargs.get(name) is not None for name in _OVERLAYS)
        is_plain = is_causal and not has_overlay and getattr(config, "is_causal", True)
        return create(MaskConfig(config, is_plain), *args, **kwargs)

    return create_ours


def _without_a_wait(create: Callable[..., Any]) -> Callable[..., Any]:
    """For recurrent layers, transformers asks the device whether a mask keeps every token."""

    def create_ours(*args: Any, **kwargs: Any) -> Any:
        is_needless = not torch.compiler.is_compiling() and _is_no_padding(kwargs.get("attention_mask"))
        return None if is_needless else create(*args, **kwargs)

    return create_ours


replace_globals(
    "masks",
    {
        name: FromStock(functools.partial(_with_our_config, name in _CAUSAL_BUILDERS))
        for name in (*_CAUSAL_BUILDERS, *_OTHER_BUILDERS)
    }
    | {"create_recurrent_attention_mask": FromStock(_without_a_wait)},
)


@dataclass
class _Terms:
    """What a mask function requires of a key, all at once."""

    causal: bool = False
    windows: list[int] = field(default_factory=list)
    documents: list[Tensor] = field(default_factory=list)
    unknown: bool = False


@functools.cache
def no_padding(device: torch.device) -> Tensor:
    """A 2D mask that is expanded from this keeps every token, which is known without a wait for the device."""
    with torch.inference_mode(False):
        return torch.ones((), dtype=torch.bool, device=device)


def _is_no_padding(mask: Any) -> bool:
    return isinstance(mask, Tensor) and not any(mask.stride()) and mask._base is no_padding(mask.device)


def build_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    allow_is_causal_skip: bool = True,
    **context: Any,
) -> Tensor | None:
    """The mask function registered with transformers. None, or an empty mask, stands for plain causal attention."""
    config, terms = context["config"], _Terms()
    if not torch.compiler.is_compiling():
        if _is_no_padding(attention_mask):
            attention_mask = None
        _collect(mask_function, terms)
    elif isinstance(config, MaskConfig) and config.is_plain:  # torch.compile cannot look into a closure
        terms.causal, terms.windows = True, [context["local_size"]] if context.get("local_size") is not None else []
        if not allow_is_causal_skip and attention_mask is None and q_length == kv_length:
            terms.documents = [_probe_documents(mask_function, batch_size, kv_length, context["device"])]
    windows_match = all(window == getattr(config, "sliding_window", None) for window in terms.windows)
    if (
        terms.unknown
        or not terms.causal
        or not windows_match
        or len(terms.documents) + (attention_mask is not None) > 1
    ):
        context.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
        sizes = (batch_size, q_length, kv_length, q_offset, kv_offset)
        return _additive(masking_utils.sdpa_mask(*sizes, mask_function, attention_mask, **context), context["dtype"])

    first_query = q_offset - kv_offset  # a new tensor: a static cache's counter moves on before attention runs
    per_key = (
        terms.documents[0]
        if terms.documents
        else masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    )
    per_key = None if per_key is None else per_key[:, kv_offset : kv_offset + kv_length]
    if allow_is_causal_skip and not terms.documents and not getattr(config, "use_bidirectional_attention", False):
        ends_together = not isinstance(first_query, Tensor) and first_query + q_length == kv_length
        is_triangle = ends_together and (q_length == 1 or q_length == kv_length)
        within_window = not terms.windows or (kv_length <= terms.windows[0] and not is_context_parallel())
        if is_triangle and within_window and (per_key is None or (not is_tracing(per_key) and per_key.all())):
            # Eager attention takes None to mean that every key is visible.
            is_eager = isinstance(config, MaskConfig) and config.config._attn_implementation in EAGER
            return torch.empty((1, 1, 1, 0), dtype=torch.int32, device=context["device"]) if is_eager else None

    header = torch.arange(_HEADER, dtype=torch.int32, device=context["device"]).mul(q_length) + first_query
    per_key = header.new_ones(()) if per_key is None else per_key.to(header)
    mask = torch.cat((header.int().expand(batch_size, -1), per_key.expand(batch_size, kv_length)), 1)[:, None, None]
    # torch 2.11 cannot compile `bool` of a list.
    return mask.expand(-1, 1 + (len(terms.windows) > 0) + 2 * (len(terms.documents) > 0), -1, -1)


masking_utils.AttentionMaskInterface.register(_NAME, build_mask)


def mask_options(mask: Tensor, q: Tensor, keys: int, config: Any, has_last_queries: bool) -> dict[str, Any]:
    """The options of `ops.attention` for what `build_mask` made, or for a caller's own 4D mask.

    With `has_last_queries`, q may be only the last of the queries that the mask was made for.
    """
    if mask.dtype == torch.int32 and mask.shape[3] == 0:
        return {"causal": True}
    if mask.dtype == torch.int32 and mask.shape[3] == _HEADER + keys:
        return {
            "causal": True,
            "window": config.sliding_window if mask.shape[1] % 2 == 0 else None,
            "q_offset": mask[:, 0, 0, 1] - q.shape[2] if has_last_queries else mask[:, 0, 0, 0],
            "segment_ids" if mask.shape[1] > 2 else "key_mask": mask[:, 0, 0, _HEADER:],
        }
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(
            f"attention_mask: expected a 4D mask to be bool (true keeps) or float (added), got {mask.dtype}"
        )
    return {"bias": _additive(mask, q.dtype) if mask.dtype == torch.bool else mask}


def dense_mask(
    q: Tensor,
    keys: int,
    *,
    causal: bool = False,
    window: int | None = None,
    q_offset: int | Tensor | None = None,
    key_mask: Tensor | None = None,
    segment_ids: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Those options as the additive mask of transformers' eager attention, which -inf would turn into NaN."""
    lowest, queries = torch.finfo(q.dtype).min, q.shape[2]
    first = torch.as_tensor(keys - queries if q_offset is None else q_offset, device=q.device).view(-1, 1, 1, 1)
    positions = first + torch.arange(queries, device=q.device)[:, None]
    distance = positions - torch.arange(keys, device=q.device)
    visible = (distance >= (0 if causal else -math.inf)) & (distance.abs() < (window or math.inf))
    if key_mask is not None:
        visible = visible & (key_mask[:, None, None, :] != 0)
    if segment_ids is not None:
        of_keys = segment_ids[:, None, None, :]
        visible = visible & (of_keys.take_along_dim(positions, 3) == of_keys)
    return (_additive(visible, q.dtype) + (0 if bias is None else bias)).clamp(min=lowest)


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -math.inf)


def _collect(function: Any, terms: _Terms) -> None:
    maker = _maker(function)
    if function is masking_utils.causal_mask_function:
        terms.causal = True
    elif maker == "and_masks":
        for part in _captured(function, "mask_functions"):
            _collect(part, terms)
    elif maker == "sliding_window_overlay":
        terms.windows.append(_captured(function, "sliding_window"))
    elif maker == "packed_sequence_mask_function":
        terms.documents.append(_captured(function, "packed_sequence_mask"))
    elif maker == "remap_positions_for_packed_sequence":  # within a document, that changes no distance
        _collect(_captured(function, "mask_function"), terms)
    else:
        terms.unknown = True


def _probe_documents(mask_function: Any, batch_size: int, length: int, device: torch.device) -> Tensor:
    """A document starts at each token that does not see the one before it."""
    batches, tokens = torch.arange(batch_size, device=device)[:, None], torch.arange(length, device=device)[None]
    return (~mask_function(batches, 0, tokens, (tokens - 1).clamp(min=0))).cumsum(1)


def _maker(function: Any) -> str | None:
    """The function of `masking_utils` that returned this closure."""
    code = getattr(function, "__code__", None)
    return code.co_qualname.split(".")[0] if code is not None and code.co_filename == masking_utils.__file__ else None


def _captured(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents
