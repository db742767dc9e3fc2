"""Llama, which is what `Family` describes."""

from tilegym.transformers.family import Family


class Llama(Family):
    name, prefix = "llama", "Llama"
    has_plain_attention = True


FAMILY = Llama()
