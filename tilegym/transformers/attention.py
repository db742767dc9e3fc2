"""An attention module's own `forward`, on our RoPE and our attention.

The config keeps its choice of attention, as other models may share it. So ours has to read stock masks too.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils import output_capturing

from tilegym import ops
from tilegym._context_parallel import is_context_parallel, is_sdpa_replaced, refuse_within_context_parallel
from tilegym._originals import globals_of, is_wholly_original, recompile_if_replaced, replaced_globals
from tilegym.backend.tracing import run_while_tracing
from tilegym.transformers.documents import CACHED, documents_as_in_flash_attention, given_documents
from tilegym.transformers.masks import EAGER, MASKS_SAY_ALL, dense_mask, mask_options
from tilegym.transformers.projections import with_joined_projections
from tilegym.transformers.rebinding import forward_on_our_globals, replace_globals

ROPE = "_tilegym_rope"  # on a module whose RoPE is ours
JOINS = "_tilegym_joins"  # on one of those whose projections may be joined
PLAIN = "_tilegym_plain"  # on one of a family that `has_plain_attention`: the names of its head norms
ATTENTION = "_tilegym_attention"  # on one whose attention is ours: the implementation that it stands in for

_COLLECTOR: Any = getattr(output_capturing, "_active_collector", None)


def attention_forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    attends = is_still_chosen(module) and not is_paged(kwargs) and not obstacle(module)
    groups, own = ["attention_weights" if _wants_weights(kwargs) else "attention"] if attends else [], module
    if ROPE in vars(module):
        groups.append("rope")
    if JOINS in vars(module):
        own = with_joined_projections(module, args[0] if args else kwargs.get("hidden_states"))
    return forward_on_our_globals(type(module), *groups)(own, *args, **kwargs)


def plain_options(module: Any, x: Tensor, call: dict[str, Any]) -> dict[str, Any] | None:
    """What a `PLAIN` module would give `ops.attention` for the input x. None if this call asks more of it."""
    config, mask = module.config, call.get("attention_mask")
    if call.get("cache") is not None or call.get("past_key_values") is not None or is_paged(call):
        return None
    if ROPE not in vars(module) or not is_still_chosen(module) or obstacle(module) or replaced_globals(type(module)):
        return None
    if (module.training and module.attention_dropout) or _wants_weights(call) or config.output_attentions:
        return None
    # For flash attention, each family has its own way to name a window.
    is_flash = vars(module)[ATTENTION] not in MASKS_SAY_ALL
    if is_flash and (getattr(module, "sliding_window", None) or getattr(config, "sliding_window", None)):
        return None
    if call.get("position_embeddings") is None or not _is_readable(mask):
        return None
    options = _visibility(module, mask, call, x[:, None], x.shape[1])
    return options | {"scale": module.scaling, "softcap": call.get("softcap"), "sinks": call.get("s_aux")}


def _wants_weights(call: dict[str, Any]) -> bool:
    """Some models, such as GPT-2, do not hand `output_attentions` down, but their hooks collect the weights."""
    if call.get("output_attentions"):
        return True
    # torch.compile cannot read a context variable, so transformers then keeps a plain one.
    collected = _COLLECTOR and (_COLLECTOR.global_var if is_dynamo_compiling() else _COLLECTOR.get())
    return collected is not None and ("attentions" in collected or "cross_attentions" in collected)


def is_still_chosen(module: Any) -> bool:
    """Whether it was swapped, and no other attention has been chosen since."""
    return ATTENTION in vars(module) and vars(module)[ATTENTION] == module.config._attn_implementation


def is_paged(call: dict[str, Any]) -> bool:
    """Continuous batching has a cache and masks of its own, which only transformers' attention reads."""
    return "write_index" in call


def obstacle(module: Any) -> str | None:
    """Why the stock attention may compute something else than ours."""
    name = module.config._attn_implementation
    if name == "sdpa" and is_sdpa_replaced() and not is_context_parallel():
        return "other code has replaced F.scaled_dot_product_attention"
    if name in EAGER and "eager_attention_forward" in replaced_globals(type(module)):
        return "its eager attention comes from other code"
    if is_dynamo_compiling():
        recompile_if_replaced(ALL_ATTENTION_FUNCTIONS.get(name))
        recompile_if_replaced(ALL_MASK_ATTENTION_FUNCTIONS.get(name))
    return None if _is_registered_original(type(module), name) else f"its {name!r} attention comes from other code"


@run_while_tracing
def _is_registered_original(kind: Any, name: str | None) -> bool:
    functions = ALL_ATTENTION_FUNCTIONS.get(name), ALL_MASK_ATTENTION_FUNCTIONS.get(name)
    if globals_of(kind.forward).value_of("ALL_ATTENTION_FUNCTIONS") is not ALL_ATTENTION_FUNCTIONS:
        return False
    return all(function is None or is_wholly_original(function) for function in functions)


class _AttentionFunctions:
    """In place of transformers' registry."""

    def __init__(self, gives_weights: bool) -> None:
        self.gives_weights = gives_weights

    def get_interface(self, name: str, eager: Callable[..., Any]) -> Callable[..., Any]:
        stock = ALL_ATTENTION_FUNCTIONS.get_interface(name, eager)
        return functools.partial(_attention, stock, eager, self.gives_weights)


replace_globals("attention", {"ALL_ATTENTION_FUNCTIONS": _AttentionFunctions(gives_weights=False)})
replace_globals("attention_weights", {"ALL_ATTENTION_FUNCTIONS": _AttentionFunctions(gives_weights=True)})


def _attention(
    stock: Callable[..., Any],
    eager: Callable[..., Any],
    gives_weights: bool,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **call: Any,
) -> tuple[Tensor, Tensor | None]:
    if not _is_readable(attention_mask):
        return stock(module, query, key, value, attention_mask, **call)
    keys = key.shape[2]
    options = _visibility(module, attention_mask, call, query, keys)
    dropout, scaling, softcap = call.get("dropout", 0.0), call.get("scaling"), call.get("softcap")
    gives_weights = gives_weights or call.get("output_attentions", module.config.output_attentions)
    if dropout or gives_weights:  # both need the whole matrix
        refuse_within_context_parallel("attention weights, nor our dropout")
        mask = dense_mask(query, keys, **options)
        return eager(module, query, key, value, mask, dropout=dropout, scaling=scaling, softcap=softcap)
    heads = ops.attention(query, key, value, scale=scaling, softcap=softcap, sinks=call.get("s_aux"), **options)
    return heads.transpose(1, 2), None


def _is_readable(mask: Any) -> bool:
    """Flash and flex attention have their own kinds of mask."""
    return mask is None or (isinstance(mask, Tensor) and mask.ndim == 4)


def _visibility(module: Any, mask: Tensor | None, call: dict[str, Any], query: Tensor, keys: int) -> dict[str, Any]:
    """The options that say which keys each query sees."""
    has_last_queries = vars(module).get("is_kv_shared_layer", False)  # Gemma 4 runs those only where logits are wanted
    if mask is not None:
        options = mask_options(mask, query, keys, module.config, has_last_queries)
    else:
        options = _without_a_mask(module, call, query, keys, has_last_queries)
    return options | _within_documents(call, query, keys, has_last_queries)


def _without_a_mask(module: Any, call: dict[str, Any], query: Tensor, keys: int, are_last: bool) -> dict[str, Any]:
    """What the chosen implementation takes None to mean."""
    name, queries = module.config._attn_implementation, query.shape[2]
    if name in EAGER and not is_context_parallel():
        return {"causal": False}
    causal = getattr(module, "is_causal", True) if call.get("is_causal") is None else call["is_causal"]
    if name in MASKS_SAY_ALL:  # one query sees every key, and several start at the first
        return {"causal": causal, "q_offset": None if are_last or queries in (1, keys) else 0}
    window = call.get("sliding_window")  # flash attention's masks leave it out
    documents = documents_as_in_flash_attention(call, query.shape[0], keys) if queries == keys else None
    options = {"causal": causal, "window": window if window is not None and window < keys else None}
    return options if documents is None else options | {"segment_ids": documents.to(query.device)}


def _within_documents(call: dict[str, Any], query: Tensor, keys: int, are_last: bool) -> dict[str, Any]:
    """The options that keep packed documents apart."""
    batch, _, queries, _ = query.shape
    length = call["seq_idx"].shape[-1] if call.get("seq_idx") is not None else keys if are_last else queries
    documents = given_documents(call, batch, length, query.device)
    if documents is None:
        return {}
    if length == keys:
        return {"segment_ids": documents}
    # Where the new tokens start: a static cache has room after them, and a sliding one has lost tokens before them.
    cached = call.get(CACHED, keys)
    first = (
        cached.to(query.device).clamp(max=keys - length) if isinstance(cached, Tensor) else min(cached, keys - length)
    )
    places = torch.arange(keys, device=query.device) - first
    of_keys = torch.where(places < 0, 0, documents[:, places.clamp(0, length - 1)])
    return {"segment_ids": of_keys, "q_offset": first + length - queries}
