"""LFM2 with experts. Most of its layers have a short convolution in place of attention."""

from typing import TYPE_CHECKING, Any

from torch import nn

from tilegym.engine.feed_forward import Experts, Router
from tilegym.engine.layers import Layer
from tilegym.engine.mixers import Mixer
from tilegym.engine.mixers.short_conv import ShortConv
from tilegym.transformers.family import Family
from tilegym.transformers.mlps import numbered_mlp
from tilegym.transformers.recurrences import CONVOLUTIONS
from tilegym.weights.norm import Norm

if TYPE_CHECKING:
    from tilegym.transformers.generation.reader import Reader


class Lfm2Moe(Family):
    name, prefix = "lfm2_moe", "Lfm2Moe"
    mlp, recurrences = staticmethod(numbered_mlp), CONVOLUTIONS
    lacks = ("residual",)
    has_uniform_layers, norms_heads, noise = False, True, ()
    final_norm, attention_out, mlp_projections = "embedding_norm", "out_proj", ("w1", "w3", "w2")

    def rotary_of(self, body: Any) -> nn.Module:
        return body.pos_emb if hasattr(body, "pos_emb") else body.rotary_emb  # renamed after 5.17

    def read_layer(self, read: "Reader", layer: Any, index: int) -> Layer:
        read.check_layer(layer, is_swapped=False)
        mixer, mlp = self.read_mixer(read, layer, index), self.read_feed_forward(read, layer.feed_forward)
        return Layer(read.norm(layer.operator_norm), mixer, None, read.norm(layer.ffn_norm), mlp, None)

    def read_mixer(self, read: "Reader", layer: Any, index: int) -> Mixer:
        if layer.is_attention_layer:
            return super().read_mixer(read, layer, index)
        module = layer.conv
        read.check_mixer(module, index)
        conv = read.convolution(module.conv, None)
        return ShortConv(read.projection(module.in_proj), conv, read.projection(module.out_proj), index)

    def read_head_norms(self, read: "Reader", module: Any, index: int) -> tuple[Norm, Norm]:
        return read.norm(module.q_layernorm), read.norm(module.k_layernorm)

    def read_experts(self, read: "Reader", block: Any) -> Experts:
        gate = read.of_kind(block.gate, "TopKRouter")
        options = {"scoring": "sigmoid", "normalize": bool(gate.norm_topk_prob), "eps": 1e-6}
        options["scale"] = gate.routed_scaling_factor
        if block.use_expert_bias:
            options["bias"] = read.small_tensor(block, "expert_bias")
        return read.experts(block.experts, Router(read.bare_projection(gate), gate.top_k, tuple(options.items())))


FAMILY = Lfm2Moe()
