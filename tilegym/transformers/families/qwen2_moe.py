"""Qwen2 with experts, and a gated one that every token takes."""

from typing import TYPE_CHECKING, Any

from tilegym.engine.feed_forward import Experts
from tilegym.transformers.family import Family, window_by_layer

if TYPE_CHECKING:
    from tilegym.transformers.generation.reader import Reader


class WithSharedExpert(Family):
    def read_experts(self, read: "Reader", block: Any) -> Experts:
        shared, gate = self.read_mlp(read, block.shared_expert), read.projection(block.shared_expert_gate)
        return super().read_experts(read, block)._replace(shared=shared, shared_gate=gate)


class Qwen2Moe(WithSharedExpert):
    name, prefix = "qwen2_moe", "Qwen2Moe"
    window = staticmethod(window_by_layer)


FAMILY = Qwen2Moe()
