"""Command R and Aya: attention and the MLP side by side behind one LayerNorm, and a factor on the logits."""

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from tilegym.engine.layers import Decoder, Layer
from tilegym.engine.mixers import Rope
from tilegym.transformers import rope
from tilegym.transformers.families.starcoder2 import WithLayerNorms
from tilegym.transformers.generation.obstacles import NO_REMEDY, Obstacle

if TYPE_CHECKING:
    from tilegym.transformers.generation.reader import Reader


class Cohere(WithLayerNorms):
    name, prefix = "cohere", "Cohere"
    rotation = ("apply_rotary_pos_emb", rope.by_doubled_pairs)
    lacks = ("residual",)

    def read_decoder(self, read: "Reader") -> Decoder:
        return super().read_decoder(read)._replace(logit_scale=read.model.logit_scale)

    def rope_tables(self, rotary: nn.Module, like: Tensor, positions: Tensor, *layer_type: str) -> Rope:
        cos, sin = super().rope_tables(rotary, like, positions)
        return cos[:, ::2].repeat(1, 2), sin[:, ::2].repeat(1, 2)

    def read_layer(self, read: "Reader", layer: Any, index: int) -> Layer:
        read.check_layer(layer, is_swapped=False)
        if getattr(layer.self_attn, "use_qk_norm", False):
            raise Obstacle("the engine has no LayerNorm of q and k", NO_REMEDY)
        norm, mixer = read.layer_norm(layer.input_layernorm), self.read_mixer(read, layer, index)
        return Layer(norm, mixer, None, None, self.read_mlp(read, layer.mlp), None, is_parallel=True)


FAMILY = Cohere()
