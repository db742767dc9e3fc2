"""Olmo 3, whose norms come only after the branches."""

from typing import TYPE_CHECKING, Any

from tilegym.engine.layers import Layer
from tilegym.transformers.family import Family, window_by_layer
from tilegym.transformers.layers import olmo_norm

if TYPE_CHECKING:
    from tilegym.transformers.generation.reader import Reader


class Olmo3(Family):
    name, prefix = "olmo3", "Olmo3"
    norm, window = staticmethod(olmo_norm), staticmethod(window_by_layer)
    lacks = ("residual",)
    ropes_by_layer = True

    def read_layer(self, read: "Reader", layer: Any, index: int) -> Layer:
        read.check_layer(layer, is_swapped=False)
        attention = self.read_attention(read, layer.self_attn, index)
        attention = attention._replace(projection_norms=self.read_head_norms(read, layer.self_attn, index))
        first, second = read.norm(layer.post_attention_layernorm), read.norm(layer.post_feedforward_layernorm)
        return Layer(None, attention, first, None, self.read_feed_forward(read, layer.mlp), second)


FAMILY = Olmo3()
