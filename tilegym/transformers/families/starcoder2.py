"""StarCoder2: Mistral with LayerNorms, and an MLP that has no gate."""

from typing import TYPE_CHECKING, Any

from tilegym.engine.layers import Layer, LayerNorm
from tilegym.transformers.family import Family, window_everywhere

if TYPE_CHECKING:
    from tilegym.transformers.generation.reader import Reader


class WithLayerNorms(Family):
    lacks: tuple[str, ...] = ("mlp", "residual")
    has_uniform_layers = False

    def read_final_norm(self, read: "Reader", module: Any) -> LayerNorm:
        return read.layer_norm(module)


class Starcoder2(WithLayerNorms):
    name, prefix = "starcoder2", "Starcoder2"
    window = staticmethod(window_everywhere)
    noise = (*Family.noise, "residual_dropout", "embedding_dropout")

    def read_layer(self, read: "Reader", layer: Any, index: int) -> Layer:
        read.check_layer(layer, is_swapped=False)
        first, second = read.layer_norm(layer.input_layernorm), read.layer_norm(layer.post_attention_layernorm)
        mlp = read.plain_mlp(layer.mlp, layer.mlp.c_fc, layer.mlp.act, layer.mlp.c_proj)
        return Layer(first, self.read_mixer(read, layer, index), None, second, mlp, None)


FAMILY = Starcoder2()
