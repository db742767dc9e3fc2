"""Solar Open: Llama with DeepSeek-V3's experts. A sigmoid scores them, a bias steers the choice, and one is shared."""

from typing import TYPE_CHECKING, Any

from tilegym.engine.feed_forward import Experts, Router
from tilegym.transformers.family import Family
from tilegym.weights.dense import Dense
from tilegym.weights.projection import Projection

if TYPE_CHECKING:
    from tilegym.transformers.generation.reader import Reader


class SolarOpen(Family):
    name, prefix = "solar_open", "SolarOpen"
    has_uniform_layers = False

    def read_experts(self, read: "Reader", block: Any) -> Experts:
        gate = read.of_kind(block.gate, "TopkRouter")
        options: dict[str, Any] = {"scoring": "sigmoid", "bias": read.small_tensor(gate, "e_score_correction_bias")}
        options |= {"normalize": bool(gate.norm_topk_prob), "eps": 1e-20, "scale": gate.routed_scaling_factor}
        options |= {"groups": gate.num_group, "top_groups": gate.topk_group, "group_top_k": 2}
        logits = Projection(Dense(read.small_tensor(gate, "weight")))
        routed = read.experts(block.experts, Router(logits, gate.top_k, tuple(options.items()), is_fp32=True))
        return routed._replace(shared=self.read_mlp(read, block.shared_experts))


FAMILY = SolarOpen()
