"""The model families that can be patched. A family is a row here; its `forward` methods stay transformers' own."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from tilegym.transformers import rope
from tilegym.transformers.forwards import Forward
from tilegym.transformers.layers import gated_mlp, gemma_norm, joined_mlp, llama_norm, numbered_mlp, olmo_norm
from tilegym.transformers.rebinding import Replacements, replace_globals
from tilegym.transformers.recurrences import CONVOLUTIONS, DELTA_RULES


def _no_window(config: Any, layer: int) -> None:
    return None


def _window_everywhere(config: Any, layer: int) -> int | None:
    return config.sliding_window


def _window_by_layer(config: Any, layer: int) -> int | None:
    return config.sliding_window if config.layer_types[layer] == "sliding_attention" else None


@dataclass(frozen=True)
class Family:
    name: str  # its folder in `transformers.models`
    prefix: str  # of its classes: `<prefix>RMSNorm`, `<prefix>MLP` or `<prefix>TextMLP`, and so on
    norm: Forward
    window: Callable[[Any, int], int | None] = _no_window  # as the family's masks have it
    mlp: Forward = gated_mlp
    rotation: tuple[str, Callable[..., Any]] = ("apply_rotary_pos_emb", rope.by_halves)  # a global, and ours for it
    recurrences: Replacements = field(default_factory=dict)
    lacks: tuple[str, ...] = ()  # parts whose classes have another structure here
    stepless: str | None = None  # what it has that the fast `generate` has not
    norms_heads: bool = False  # of q and k, before RoPE
    ropes_by_layer: bool = False  # a table for each type of layer
    caps_scores: bool = False
    is_sandwich: bool = False  # a norm after each branch too, and logits that may be capped
    shares_an_expert: bool = False

    @property
    def modeling(self) -> str:
        return f"transformers.models.{self.name}.modeling_{self.name}"

    def has(self, module: nn.Module, *kinds: str) -> bool:
        """Matched by name, as other libraries rebind the classes in the modeling module."""
        names = [self.prefix + infix + kind for kind in kinds for infix in ("", "Text")]
        return any(cls.__name__ in names and cls.__module__ == self.modeling for cls in type(module).__mro__)

    def modules(self, model: nn.Module, *kinds: str) -> list[nn.Module]:
        return [module for module in model.modules() if self.has(module, *kinds)]


_OWN_LAYERS = ("residual",)

_GEMMA3 = Family(
    "gemma3", "Gemma3", gemma_norm, _window_by_layer, norms_heads=True, ropes_by_layer=True, is_sandwich=True
)
_GEMMA4 = Family(
    "gemma4",
    "Gemma4",
    olmo_norm,
    _window_by_layer,
    rotation=("apply_rotary_pos_emb", rope.of_one_tensor),
    lacks=_OWN_LAYERS,
    norms_heads=True,
    ropes_by_layer=True,
    is_sandwich=True,
)
_QWEN3_5 = Family(
    "qwen3_5",
    "Qwen3_5",
    gemma_norm,
    recurrences={**CONVOLUTIONS, **DELTA_RULES},
    lacks=_OWN_LAYERS,
    stepless="recurrent layers",
)

# By `config.model_type`.
FAMILIES = {
    "deepseek_v2": Family(
        "deepseek_v2",
        "DeepseekV2",
        llama_norm,
        rotation=("apply_rotary_emb", rope.by_complex_pairs),
        stepless="latent attention",
    ),
    "gemma": Family("gemma", "Gemma", gemma_norm),
    "gemma2": Family("gemma2", "Gemma2", gemma_norm, _window_by_layer, caps_scores=True, is_sandwich=True),
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4,
    "gpt_oss": Family(
        "gpt_oss",
        "GptOss",
        olmo_norm,
        _window_by_layer,
        rotation=("apply_rotary_pos_emb", rope.by_narrow_tables),
        lacks=("mlp",),
    ),
    "lfm2_moe": Family(
        "lfm2_moe",
        "Lfm2Moe",
        llama_norm,
        mlp=numbered_mlp,
        recurrences=CONVOLUTIONS,
        lacks=_OWN_LAYERS,
        stepless="convolution layers",
    ),
    "llama": Family("llama", "Llama", llama_norm),
    "mistral": Family("mistral", "Mistral", llama_norm, _window_everywhere),
    "mixtral": Family("mixtral", "Mixtral", llama_norm, _window_everywhere),
    "olmo3": Family("olmo3", "Olmo3", olmo_norm, _window_by_layer, lacks=_OWN_LAYERS, ropes_by_layer=True),
    "olmoe": Family("olmoe", "Olmoe", llama_norm),
    "phi3": Family("phi3", "Phi3", llama_norm, _window_everywhere, mlp=joined_mlp, lacks=_OWN_LAYERS),
    "qwen2": Family("qwen2", "Qwen2", llama_norm, _window_by_layer),
    "qwen2_moe": Family("qwen2_moe", "Qwen2Moe", llama_norm, _window_by_layer, shares_an_expert=True),
    "qwen3": Family("qwen3", "Qwen3", llama_norm, _window_by_layer, norms_heads=True),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_moe": Family("qwen3_moe", "Qwen3Moe", llama_norm, _window_everywhere, norms_heads=True),
}

for _family in FAMILIES.values():
    replace_globals("rope", dict([_family.rotation]), _family.modeling)
    replace_globals("recurrence", _family.recurrences, _family.modeling)


def family_of(model: nn.Module) -> Family:
    """The family of a transformers model, or of the one inside a wrapper such as PEFT's or DDP."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    model_types = (getattr(getattr(module, "config", None), "model_type", None) for module in modules)
    model_type = next(filter(None, model_types), None)
    if model_type is None:
        raise TypeError(f"model: expected a transformers model, got {type(model).__name__}")
    if model_type not in FAMILIES:
        raise ValueError(f"model: the family {model_type!r} is not supported; expected one of {', '.join(FAMILIES)}")
    family = FAMILIES[model_type]
    if not family.modules(model, "Attention"):
        raise ValueError(f"model: expected the classes of {family.modeling}, but its layers come from other code")
    return family
