"""SmolLM3: Llama with no RoPE in some layers."""

from typing import TYPE_CHECKING, Any

from tilegym.engine.mixers.attention import Attention
from tilegym.transformers.family import NO_TURN, Family, window_by_layer

if TYPE_CHECKING:
    from tilegym.transformers.generation.reader import Reader


class SmolLM3(Family):
    name, prefix = "smollm3", "SmolLM3"
    window = staticmethod(window_by_layer)

    def read_attention(self, read: "Reader", module: Any, index: int) -> Attention:
        attention = super().read_attention(read, module, index)
        return attention if module.use_rope else attention._replace(rope=NO_TURN)


FAMILY = SmolLM3()
