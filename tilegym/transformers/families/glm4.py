"""GLM-4: GLM with a norm after each branch too."""

from typing import TYPE_CHECKING, Any

from tilegym.engine.layers import Layer
from tilegym.transformers.families.glm import Glm

if TYPE_CHECKING:
    from tilegym.transformers.generation.reader import Reader


class Glm4(Glm):
    name, prefix = "glm4", "Glm4"
    lacks = ("residual",)

    def read_layer(self, read: "Reader", layer: Any, index: int) -> Layer:
        first, second = read.norm(layer.post_self_attn_layernorm), read.norm(layer.post_mlp_layernorm)
        return super().read_layer(read, layer, index)._replace(after_mixer=first, after_mlp=second)


FAMILY = Glm4()
