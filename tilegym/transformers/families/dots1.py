"""dots.llm1: Qwen3 with Solar Open's experts."""

from tilegym.transformers.families.solar_open import SolarOpen
from tilegym.transformers.family import window_by_layer


class Dots1(SolarOpen):
    name, prefix = "dots1", "Dots1"
    window = staticmethod(window_by_layer)
    norms_heads = True


FAMILY = Dots1()
