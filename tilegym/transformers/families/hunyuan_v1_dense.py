"""Hunyuan, whose heads are normalised after RoPE."""

from typing import TYPE_CHECKING, Any

from tilegym.engine.mixers.attention import Attention, EarlyRope
from tilegym.transformers.family import NO_TURN, Family
from tilegym.weights.norm import Norm

if TYPE_CHECKING:
    from tilegym.transformers.generation.reader import Reader


class HunyuanDense(Family):
    name, prefix = "hunyuan_v1_dense", "HunYuanDenseV1"
    norms_heads = True

    def read_attention(self, read: "Reader", module: Any, index: int) -> Attention:
        attention = super().read_attention(read, module, index)
        return attention._replace(rope=NO_TURN, early_rope=EarlyRope(attention.rope))

    def read_head_norms(self, read: "Reader", module: Any, index: int) -> tuple[Norm, Norm]:
        return read.norm(module.query_layernorm), read.norm(module.key_layernorm)


FAMILY = HunyuanDense()
