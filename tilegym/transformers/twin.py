"""A model's shrunken twin: the same classes, layers and settings, but narrow, random, and in float64 on the CPU."""

import copy
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tilegym._originals import function_in
from tilegym.transformers import forwards, towers
from tilegym.transformers.family import HEADS, RECURRENT_MIXERS, Family
from tilegym.transformers.rebinding import FromStock, forward_on_our_globals, replace_globals

VOCABULARY = 64

_HEAD_DIM = 32
_SIZES = {
    **{"head_dim": _HEAD_DIM, "global_head_dim": _HEAD_DIM, "num_global_key_value_heads": 1},
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"), 32),
    **{"num_experts": 8, "num_local_experts": 8, "num_experts_per_tok": 2, "vocab_size": VOCABULARY},
    # Low enough that a few tokens reach them.
    **{"sliding_window": 4, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 2.0},
    **{"clip_qkv": 1.0, "swiglu_limit": 1.0},
}
_UNUSED = ("quantization_config", "auto_map", "_name_or_path", "dtype")
_OFFSETS = 4096  # at which a weight may start in the random numbers


def blueprint(model: nn.Module, family: Family) -> tuple[type, type, dict[str, Any]]:
    """The twin's class, that of its config, and its settings. A model with another head gets a language model's."""
    head: Any = next(iter(family.modules(model, *HEADS)), None)
    if head is not None:
        kind, config = family.class_of(head, *HEADS), head.config
    else:
        kind, config = family.head_for(model)
    assert kind is not None
    settings = copy.deepcopy(config.to_dict())
    text = settings.get("text_config") or settings
    for name in _UNUSED:
        settings.pop(name, None)
        text.pop(name, None)
    _shrink(text, {**_SIZES, **family.twin_sizes})
    family.shrink_twin(text)
    if family.has_packed_tower and "vision_config" in settings:
        towers.shrink(settings["vision_config"], text["hidden_size"])
    return kind, type(config), settings


def build(family: Family, kind: Any, config_kind: Any, settings: dict[str, Any]) -> Any:
    """It draws nothing from the global generator. A tower in which nothing is swapped gets no weights."""
    config = config_kind.from_dict(copy.deepcopy(settings), attn_implementation="eager", experts_implementation="eager")
    with torch.device("meta"):
        twin = kind(config).eval()
    modules = [*getattr(twin.model, "language_model", twin.model).modules(), twin.lm_head]
    beside = [child for name, child in twin.model.named_children() if name in family.twin_embedders]
    modules += [module for each in (*beside, *towers.of(twin, family)) for module in each.modules()]
    largest = max(weight.numel() for module in modules for weight in module.parameters(recurse=False))
    generator = torch.Generator().manual_seed(0)
    numbers = torch.randn(largest + _OFFSETS, generator=generator, dtype=torch.float32, device="cpu").double()
    scaled = functools.cache(lambda width: numbers / math.sqrt(width))
    starts = iter(range(0, 2**62, 37))
    for module in modules:
        for name, x in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            place = slice(start := next(starts) % _OFFSETS, start + x.numel())
            if x.numel() == 1:  # it may scale the stream; if that faded, rounding would grow from layer to layer
                values = numbers.new_full((1,), 0.99)
            elif x.ndim < 2:
                values = 0.5 + 0.3 * numbers[place].tanh()
            else:  # views of one tensor, as drawing each would take longer than the check
                width = 1 if isinstance(module, nn.Embedding) else 2 ** x.shape[-1].bit_length()
                values = scaled(width)[place]
            # Not `setattr`, which accelerate's `init_empty_weights` redirects in every thread.
            if isinstance(x, nn.Parameter):
                module._parameters[name] = nn.Parameter(values.view(x.shape), requires_grad=False)
            else:
                module._buffers[name] = values.view(x.shape)
    return twin


def use_plain_recurrences(twin: Any, family: Family) -> None:
    """Where their packages are installed, transformers would call kernels that need a GPU."""
    plain = {name: None if ours is None else FromStock(_plain) for name, ours in family.recurrences.items()}
    replace_globals("plain", plain, family.modeling)
    for module in family.modules(twin, *RECURRENT_MIXERS):
        forwards.swap(module, forward_on_our_globals(type(module), "plain"))


def _plain(function: Any) -> Callable[..., Any]:
    inner = inspect.unwrap(function_in(function))
    known = inspect.signature(inner).parameters
    return lambda *args, **kwargs: inner(*args, **{name: value for name, value in kwargs.items() if name in known})


def _shrink(text: dict[str, Any], sizes: dict[str, Any]) -> None:
    """What is off stays off."""
    heads, kv_heads = text["num_attention_heads"], text.get("num_key_value_heads")
    head_dim = text.get("head_dim") or text["hidden_size"] // heads
    text |= {name: size for name, size in sizes.items() if text.get(name)}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2 if kv_heads in (None, heads) else 1}
    text |= {"hidden_size": 2 * _HEAD_DIM, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    for own in (text.get("per_layer_config") or {}).values():
        own |= {name: size for name, size in {**sizes, "num_key_value_heads": 1}.items() if own.get(name)}
    rope = text.get("rope_parameters") or {}
    for name in rope.keys() & {"short_factor", "long_factor"}:  # one for each pair of features
        rope[name] = [1.0] * (len(rope[name]) * _HEAD_DIM // head_dim)
