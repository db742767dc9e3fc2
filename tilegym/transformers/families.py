"""The model families that can be patched. A family is a row here; its `forward` methods stay transformers' own."""

from dataclasses import dataclass

from torch import nn

from tilegym.transformers.forwards import Forward
from tilegym.transformers.layers import gemma_norm, llama_norm


@dataclass(frozen=True)
class Family:
    name: str  # its folder in `transformers.models`
    prefix: str  # of its classes: `<prefix>RMSNorm`, `<prefix>MLP`, `<prefix>Attention` and so on
    norm: Forward

    @property
    def modeling(self) -> str:
        return f"transformers.models.{self.name}.modeling_{self.name}"

    def modules(self, model: nn.Module, *kinds: str) -> list[nn.Module]:
        """Matched by name, as other libraries rebind the classes in the modeling module."""
        wanted = {(self.modeling, self.prefix + kind) for kind in kinds}
        return [m for m in model.modules() if any((cls.__module__, cls.__name__) in wanted for cls in type(m).__mro__)]


_GEMMA3 = Family("gemma3", "Gemma3", gemma_norm)

# By `config.model_type`.
FAMILIES = {
    "gemma": Family("gemma", "Gemma", gemma_norm),
    "gemma2": Family("gemma2", "Gemma2", gemma_norm),
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "llama": Family("llama", "Llama", llama_norm),
    "mistral": Family("mistral", "Mistral", llama_norm),
    "qwen2": Family("qwen2", "Qwen2", llama_norm),
    "qwen2_moe": Family("qwen2_moe", "Qwen2Moe", llama_norm),
    "qwen3": Family("qwen3", "Qwen3", llama_norm),
    "qwen3_moe": Family("qwen3_moe", "Qwen3Moe", llama_norm),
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
