"""GLM-4.5: Solar Open's experts, and norms on the heads if the config asks."""

from typing import TYPE_CHECKING, Any

from tilegym.engine.mixers.attention import Attention
from tilegym.transformers.families.solar_open import SolarOpen
from tilegym.transformers.family import with_head_norms

if TYPE_CHECKING:
    from tilegym.transformers.generation.reader import Reader


class Glm4Moe(SolarOpen):
    name, prefix = "glm4_moe", "Glm4Moe"

    def read_attention(self, read: "Reader", module: Any, index: int) -> Attention:
        norms = self.read_head_norms(read, module, index) if module.use_qk_norm else None
        return with_head_norms(super().read_attention(read, module, index), norms)


FAMILY = Glm4Moe()
