"""K-EXAONE: EXAONE 4's attention, in Llama's layers, with Solar Open's experts."""

from typing import TYPE_CHECKING, Any

from tilegym.engine.mixers.attention import Attention
from tilegym.transformers.families.solar_open import SolarOpen
from tilegym.transformers.family import NO_TURN, window_by_layer

if TYPE_CHECKING:
    from tilegym.transformers.generation.reader import Reader


class ExaoneMoe(SolarOpen):
    name, prefix = "exaone_moe", "ExaoneMoe"
    window, norms_heads = staticmethod(window_by_layer), True

    def read_attention(self, read: "Reader", module: Any, index: int) -> Attention:
        attention = super().read_attention(read, module, index)
        return attention if module.sliding_window is None or module.is_sliding else attention._replace(rope=NO_TURN)


FAMILY = ExaoneMoe()
