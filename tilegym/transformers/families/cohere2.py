"""Command R7B and Command A: Cohere with sliding layers, and RoPE in only those."""

from typing import TYPE_CHECKING, Any

from tilegym.engine.mixers.attention import Attention
from tilegym.transformers.families.cohere import Cohere
from tilegym.transformers.family import NO_TURN, window_by_layer

if TYPE_CHECKING:
    from tilegym.transformers.generation.reader import Reader


class Cohere2(Cohere):
    name, prefix = "cohere2", "Cohere2"
    window = staticmethod(window_by_layer)

    def read_attention(self, read: "Reader", module: Any, index: int) -> Attention:
        attention = super().read_attention(read, module, index)
        return attention._replace(rope=NO_TURN) if module.sliding_window is None else attention


FAMILY = Cohere2()
