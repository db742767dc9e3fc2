"""Qwen2-VL: Qwen2 behind a vision tower. A position has a time, a height and a width."""

import importlib
from typing import Any, ClassVar

from torch import Tensor, nn

from tilegym.engine.mixers import Rope
from tilegym.transformers.family import Family, window_by_layer


class QwenWithImages(Family):
    """A prompt's images go through the model's own `forward`. The engine goes on from its last position."""

    is_multimodal = has_packed_tower = True

    def head_for(self, model: nn.Module) -> tuple[type, Any]:
        modeling, body = importlib.import_module(self.modeling), self.modules(model, "Model")[0]
        config: Any = body.config
        whole = getattr(modeling, f"{self.prefix}ForConditionalGeneration")
        if hasattr(body, "visual"):
            return whole, config
        if hasattr(modeling, f"{self.prefix}ForCausalLM"):
            return super().head_for(model)
        return whole, whole.config_class(text_config=config.to_dict())

    def rope_tables(self, rotary: nn.Module, like: Tensor, positions: Tensor, *layer_type: str) -> Rope:
        """In text, the three are equal."""
        cos, sin = rotary(like, positions.expand(3, 1, -1))
        return cos[0], sin[0]


class Qwen2VL(QwenWithImages):
    name, prefix = "qwen2_vl", "Qwen2VL"
    other_classes: ClassVar = {"MLP": "Qwen2MLP", "VisionAttention": "VisionAttention"}
    window = staticmethod(window_by_layer)

    def shrink_twin(self, text: dict[str, Any]) -> None:
        eighth = text["hidden_size"] // text["num_attention_heads"] // 8
        text["rope_parameters"]["mrope_section"] = [2 * eighth, eighth, eighth]


FAMILY = Qwen2VL()
