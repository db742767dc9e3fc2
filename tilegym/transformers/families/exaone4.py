"""EXAONE 4: norms on the heads and after the branches. Where there are sliding layers, only those have RoPE."""

from typing import TYPE_CHECKING, Any

from tilegym.engine.layers import Layer
from tilegym.engine.mixers.attention import Attention
from tilegym.transformers.family import NO_TURN, Family, window_by_layer

if TYPE_CHECKING:
    from tilegym.transformers.generation.reader import Reader


class Exaone4(Family):
    name, prefix = "exaone4", "Exaone4"
    window, norms_heads = staticmethod(window_by_layer), True
    lacks = ("residual",)

    def read_layer(self, read: "Reader", layer: Any, index: int) -> Layer:
        read.check_layer(layer, is_swapped=False)
        attention, mlp = self.read_attention(read, layer.self_attn, index), self.read_mlp(read, layer.mlp)
        first, second = read.norm(layer.post_attention_layernorm), read.norm(layer.post_feedforward_layernorm)
        return Layer(None, attention, first, None, mlp, second)

    def read_attention(self, read: "Reader", module: Any, index: int) -> Attention:
        attention = super().read_attention(read, module, index)
        return attention if module.sliding_window is None or module.is_sliding else attention._replace(rope=NO_TURN)


FAMILY = Exaone4()
