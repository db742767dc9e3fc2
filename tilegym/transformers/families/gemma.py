"""Gemma, whose norms multiply by one plus their weight."""

from tilegym.transformers.family import Family
from tilegym.transformers.layers import gemma_norm


class Gemma(Family):
    name, prefix = "gemma", "Gemma"
    norm = staticmethod(gemma_norm)
    has_plain_attention = True


FAMILY = Gemma()
