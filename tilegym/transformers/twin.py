"""A model's shrunken twin: the same classes, layers and settings, but narrow, random, and in float64 on the CPU."""

import copy
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from tilegym._originals import function_in
from tilegym.backend.selector import use_backend
from tilegym.transformers import forwards, towers
from tilegym.transformers.family import HEADS, RECURRENT_MIXERS, Family
from tilegym.transformers.rebinding import FromStock, forward_on_our_globals, replace_globals

Result = TypeVar("Result")

VOCABULARY = 64

_HEAD_DIM = 32
_SIZES = {
    **{"head_dim": _HEAD_DIM, "global_head_dim": _HEAD_DIM, "num_global_key_value_heads": 1},
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"), 32),
    **{"num_experts": 8, "num_local_experts": 8, "num_experts_per_tok": 2, "vocab_size": VOCABULARY},
    **{"n_routed_experts": 8, "moe_num_experts": 8, "n_group": 2, "topk_group": 1, "rotary_dim": _HEAD_DIM // 2},
    **{"num_expert_group": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_num_heads": 2},
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "linear_head_dim"), 16),
    **dict.fromkeys(("mamba_d_state", "ssm_state_size", "mamba_chunk_size", "chunk_size"), 8),
    **{"mamba_n_heads": 8, "mamba_num_heads": 8, "mamba_d_head": 16, "mamba_head_dim": 16, "mamba_d_ssm": 128},
    **dict.fromkeys(("ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim", "n_inner"), 32),
    **{"decoder_attention_heads": 2, "lru_width": 2 * _HEAD_DIM},
    **{"bos_token_id": 1, "eos_token_id": 2},
    # Low enough that a few tokens reach them.
    **{"sliding_window": 4, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 2.0},
    **{"clip_qkv": 1.0, "swiglu_limit": 1.0},
}
_LATENT_SIZES = {
    **{"kv_lora_rank": 32, "q_lora_rank": 24, "n_group": 4, "num_expert_group": 4, "topk_group": 2},
    **{"qk_nope_head_dim": 16, "qk_rope_head_dim": _HEAD_DIM, "qk_head_dim": 16 + _HEAD_DIM, "v_head_dim": 8},
}
_UNUSED = ("quantization_config", "auto_map", "_name_or_path", "dtype")
_DRAWS = ("normal", "normal_", "uniform_", "kaiming_uniform_")
_MOST_NUMBERS = 2**26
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
    shrink(text, config.get_text_config().attribute_map, family.twin_sizes)
    family.shrink_twin(text)
    if family.has_packed_tower and "vision_config" in settings:
        towers.shrink(settings["vision_config"], text["hidden_size"])
    return kind, type(config), settings


def build(family: Family, kind: Any, config_kind: Any, settings: dict[str, Any]) -> Any:
    """It draws nothing from the global generator. A tower in which nothing is swapped gets no weights."""
    config = config_kind.from_dict(copy.deepcopy(settings), attn_implementation="eager", experts_implementation="eager")
    with torch.device("meta"), _OwnDraws():
        twin = kind(config).eval()
    text = getattr(getattr(twin, "model", None), "language_model", None)
    modules = [*twin.modules()]
    if text is not None:
        beside = [child for name, child in twin.model.named_children() if name in family.twin_embedders]
        modules = [
            module for each in (text, twin.lm_head, *beside, *towers.of(twin, family)) for module in each.modules()
        ]
    largest = max(x.numel() for module in modules for x in (*module.parameters(False), *module.buffers(False)))
    if largest > _MOST_NUMBERS:
        raise ValueError(f"a weight of its twin would still hold {largest} numbers")
    generator = torch.Generator().manual_seed(0)
    numbers = torch.randn(largest + _OFFSETS, generator=generator, dtype=torch.float32, device="cpu").double()
    scaled = functools.cache(lambda width: numbers / math.sqrt(width))
    starts = iter(range(0, 2**62, 37))
    for module in modules:
        for name, x in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            place = slice(start := next(starts) % _OFFSETS, start + x.numel())
            if not x.is_floating_point():  # positions, or a table that routes tokens
                values = torch.arange(x.numel()).remainder(x.shape[-1] if 0 < x.ndim < 3 else 2).to(x.dtype)
            elif x.numel() == 1:  # it may scale the stream; if that faded, rounding would grow from layer to layer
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


class _OwnDraws(TorchFunctionMode):
    """`torch.normal` and `torch.Tensor(n)` ignore the default device, so a constructor may really draw."""

    def __torch_function__(self, function: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in _DRAWS:
            kwargs = {**(kwargs or {}), "generator": torch.Generator()}
        return function(*args, **kwargs or {})


def in_a_clean_thread(work: Callable[[], Result]) -> Result:
    """On the reference ops, and with none of the caller's modes: no autocast, default device, tracing or recording."""

    def run() -> Result:
        with use_backend("pytorch"):
            return work()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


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


def shrink(text: dict[str, Any], aliases: Mapping[str, str], own_sizes: Mapping[str, Any]) -> None:
    """What is off stays off. `aliases` are the config's own names for the usual settings."""
    hidden, heads = (aliases.get(name, name) for name in ("hidden_size", "num_attention_heads"))
    sizes = {aliases.get(name, name): size for name, size in _SIZES.items()} | _SIZES | dict(own_sizes)
    sizes |= _LATENT_SIZES if text.get("kv_lora_rank") else {}
    head_dim = text.get("head_dim") or text[hidden] // text[heads]
    window = text.get("sliding_window")
    text |= {name: size for name, size in sizes.items() if text.get(name)}
    text["num_key_value_heads"] = 2 if text.get("num_key_value_heads") in (None, text[heads]) else 1
    text |= {heads: 2, hidden: 2 * _HEAD_DIM, "pad_token_id": 0}
    for own in (text.get("per_layer_config") or {}).values():
        other = {"num_key_value_heads": 1} | ({} if own.get("sliding_window") == window else {"sliding_window": 3})
        own |= {name: size for name, size in (sizes | other).items() if own.get(name)}
    rope = text.get("rope_parameters") or {}
    for name in rope.keys() & {"short_factor", "long_factor"}:  # one for each pair of features
        rope[name] = [1.0] * (len(rope[name]) * _HEAD_DIM // head_dim)
