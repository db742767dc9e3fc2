"""DeepSeek-V3, R1 and Kimi K2: DeepSeek-V2's latent attention, with Solar Open's experts."""

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from tilegym.engine.mixers import Mixer, Rope
from tilegym.transformers import rope
from tilegym.transformers.families.deepseek_v2 import read_latent
from tilegym.transformers.families.solar_open import SolarOpen
from tilegym.transformers.generation.obstacles import NO_REMEDY, Obstacle

if TYPE_CHECKING:
    from tilegym.transformers.generation.reader import Reader

_BY_HALVES = "its rope_interleave is off, and ours turns neighbouring pairs"


class DeepseekV3(SolarOpen):
    name, prefix = "deepseek_v3", "DeepseekV3"
    rotation = ("apply_rotary_pos_emb_interleave", rope.by_pairs_set_apart)
    caches_pairs_apart = True

    def obstacle(self, part: str, module: Any) -> str | None:
        return _BY_HALVES if part == "rope" and not module.config.rope_interleave else None

    def rope_tables(self, rotary: nn.Module, like: Tensor, positions: Tensor, *layer_type: str) -> Rope:
        cos, sin = (table.chunk(2, 1)[0].contiguous() for table in super().rope_tables(rotary, like, positions))
        return cos, sin

    def read_mixer(self, read: "Reader", layer: Any, index: int) -> Mixer:
        if reason := self.obstacle("rope", layer.self_attn):
            raise Obstacle(reason, NO_REMEDY)
        return read_latent(read, layer.self_attn, index)


FAMILY = DeepseekV3()
