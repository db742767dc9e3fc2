"""FlexOlmo: Olmo 2 with experts."""

from tilegym.transformers.families.olmo2 import Olmo2


class FlexOlmo(Olmo2):
    name, prefix = "flex_olmo", "FlexOlmo"


FAMILY = FlexOlmo()
