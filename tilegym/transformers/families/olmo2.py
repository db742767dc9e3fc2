"""Olmo 2: Olmo 3 with no sliding layers."""

from tilegym.transformers.families.olmo3 import Olmo3
from tilegym.transformers.family import no_window


class Olmo2(Olmo3):
    name, prefix = "olmo2", "Olmo2"
    window, ropes_by_layer = staticmethod(no_window), False


FAMILY = Olmo2()
