"""The model families that can be patched. A family is a row here; its `forward` methods stay transformers' own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from tilegym.transformers.forwards import Forward
from tilegym.transformers.layers import gemma_norm, llama_norm


def _no_window(config: Any, layer: int) -> None:
    return None


def _window_everywhere(config: Any, layer: int) -> int | None:
    return config.sliding_window


def _window_by_layer(config: Any, layer: int) -> int | None:
    return config.sliding_window if config.layer_types[layer] == "sliding_attention" else None


@dataclass(frozen=True)
class Family:
    name: str  # its folder in `transformers.models`
    prefix: str  # of its classes: `<prefix>RMSNorm`, `<prefix>MLP`, `<prefix>Attention` and so on
    norm: Forward
    window: Callable[[Any, int], int | None] = _no_window  # as the family's masks have it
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
        names = [self.prefix + kind for kind in kinds]
        return any(cls.__name__ in names and cls.__module__ == self.modeling for cls in type(module).__mro__)

    def modules(self, model: nn.Module, *kinds: str) -> list[nn.Module]:
        return [module for module in model.modules() if self.has(module, *kinds)]


_GEMMA3 = Family(
    "gemma3", "Gemma3", gemma_norm, _window_by_layer, norms_heads=True, ropes_by_layer=True, is_sandwich=True
)

# By `config.model_type`.
FAMILIES = {
    "gemma": Family("gemma", "Gemma", gemma_norm),
    "gemma2": Family("gemma2", "Gemma2", gemma_norm, _window_by_layer, caps_scores=True, is_sandwich=True),
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "llama": Family("llama", "Llama", llama_norm),
    "mistral": Family("mistral", "Mistral", llama_norm, _window_everywhere),
    "qwen2": Family("qwen2", "Qwen2", llama_norm, _window_by_layer),
    "qwen2_moe": Family("qwen2_moe", "Qwen2Moe", llama_norm, _window_by_layer, shares_an_expert=True),
    "qwen3": Family("qwen3", "Qwen3", llama_norm, _window_by_layer, norms_heads=True),
    "qwen3_moe": Family("qwen3_moe", "Qwen3Moe", llama_norm, _window_everywhere, norms_heads=True),
}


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
