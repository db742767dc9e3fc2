"""Phi-1 to Phi-2: attention and an MLP with no gate, side by side behind one LayerNorm."""

from typing import TYPE_CHECKING, Any

from tilegym.engine.layers import Layer
from tilegym.transformers.families.starcoder2 import WithLayerNorms
from tilegym.transformers.family import Family
from tilegym.transformers.generation.obstacles import NO_REMEDY, Obstacle

if TYPE_CHECKING:
    from tilegym.transformers.generation.reader import Reader


class Phi(WithLayerNorms):
    name, prefix = "phi", "Phi"
    noise = (*Family.noise, "resid_pdrop", "embd_pdrop")
    final_norm, attention_out = "final_layernorm", "dense"

    def read_layer(self, read: "Reader", layer: Any, index: int) -> Layer:
        read.check_layer(layer, is_swapped=False)
        if layer.self_attn.qk_layernorm:
            raise Obstacle("the engine has no LayerNorm of q and k", NO_REMEDY)
        norm, mixer = read.layer_norm(layer.input_layernorm), self.read_mixer(read, layer, index)
        mlp = read.plain_mlp(layer.mlp, layer.mlp.fc1, layer.mlp.activation_fn, layer.mlp.fc2)
        return Layer(norm, mixer, None, None, mlp, None, is_parallel=True)


FAMILY = Phi()
