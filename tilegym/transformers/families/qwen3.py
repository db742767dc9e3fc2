"""Qwen3: Qwen2 with a norm on each head of q and k."""

from tilegym.transformers.family import Family, window_by_layer


class Qwen3(Family):
    name, prefix = "qwen3", "Qwen3"
    window = staticmethod(window_by_layer)
    norms_heads = True
    has_plain_attention = True


FAMILY = Qwen3()
