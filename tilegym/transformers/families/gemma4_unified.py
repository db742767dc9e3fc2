"""Gemma 4 with no towers: patches and sound are projected straight into the text model."""

from tilegym.transformers.families.gemma4 import Gemma4


class Gemma4Unified(Gemma4):
    name, prefix = "gemma4_unified", "Gemma4Unified"


FAMILY = Gemma4Unified()
