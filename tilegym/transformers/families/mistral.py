"""Mistral: Llama with a sliding window."""

from tilegym.transformers.family import Family, window_everywhere


class Mistral(Family):
    name, prefix = "mistral", "Mistral"
    window = staticmethod(window_everywhere)
    has_plain_attention = True


FAMILY = Mistral()
