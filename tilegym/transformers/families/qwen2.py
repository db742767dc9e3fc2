"""Qwen2 and Qwen2.5."""

from tilegym.transformers.family import Family, window_by_layer


class Qwen2(Family):
    name, prefix = "qwen2", "Qwen2"
    window = staticmethod(window_by_layer)
    has_plain_attention = True


FAMILY = Qwen2()
