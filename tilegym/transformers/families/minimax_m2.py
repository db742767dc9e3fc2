"""MiniMax-M2: norms of q and k across the heads, and experts that a sigmoid scores."""

from typing import TYPE_CHECKING, Any

from tilegym.engine.feed_forward import Experts, Router
from tilegym.engine.mixers.attention import Attention
from tilegym.transformers.family import Family

if TYPE_CHECKING:
    from tilegym.transformers.generation.reader import Reader


class MiniMaxM2(Family):
    name, prefix = "minimax_m2", "MiniMaxM2"
    noise = (*Family.noise, "router_jitter_noise")

    def read_attention(self, read: "Reader", module: Any, index: int) -> Attention:
        norms = self.read_head_norms(read, module, index)
        return super().read_attention(read, module, index)._replace(projection_norms=norms)

    def read_experts(self, read: "Reader", block: Any) -> Experts:
        gate, bias = read.of_kind(block.gate, "TopKRouter"), read.small_tensor(block, "e_score_correction_bias")
        options = (("scoring", "sigmoid"), ("bias", bias), ("normalize", True))
        return read.experts(block.experts, Router(read.bare_projection(gate), gate.top_k, options))


FAMILY = MiniMaxM2()
