"""Qwen3.5. Most of its layers have the gated delta rule; the others gate their attention."""

from typing import TYPE_CHECKING, Any

from tilegym.engine.mixers import Mixer
from tilegym.engine.mixers.attention import Attention
from tilegym.engine.mixers.delta_net import DeltaNet
from tilegym.transformers.families.qwen3_vl import Qwen3VL
from tilegym.transformers.layers import gemma_norm
from tilegym.transformers.recurrences import CONVOLUTIONS, DELTA_RULES
from tilegym.weights.projection import Projection

if TYPE_CHECKING:
    from tilegym.transformers.generation.reader import Reader


class Qwen3_5(Qwen3VL):
    name, prefix = "qwen3_5", "Qwen3_5"
    norm, recurrences = staticmethod(gemma_norm), {**CONVOLUTIONS, **DELTA_RULES}
    lacks: tuple[str, ...] = ("residual",)
    has_uniform_layers = False

    def read_attention(self, read: "Reader", module: Any, index: int) -> Attention:
        return super().read_attention(read, module, index)._replace(is_gated=True)

    def read_mixer(self, read: "Reader", layer: Any, index: int) -> Mixer:
        if not hasattr(layer, "linear_attn"):
            return super().read_mixer(read, layer, index)
        module = layer.linear_attn
        read.check_mixer(module, index)
        conv = read.convolution(module.conv1d, module.activation)
        decay = read.small_tensor(module, "A_log"), read.small_tensor(module, "dt_bias")
        ending = read.norm(module.norm), read.projection(module.out_proj)
        return DeltaNet(*self.read_inputs(read, module), conv, *decay, *ending, index, module.head_k_dim)

    def read_inputs(
        self, read: "Reader", module: Any
    ) -> tuple[Projection, Projection | None, Projection | None, Projection]:
        """A recurrent layer's projections to qkv, z, a and b."""
        qkv, z, a, b = (read.projection(getattr(module, f"in_proj_{name}")) for name in ("qkv", "z", "a", "b"))
        return qkv, z, a, b


FAMILY = Qwen3_5()
