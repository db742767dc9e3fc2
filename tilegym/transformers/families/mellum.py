"""Mellum: Qwen3 with experts, and a RoPE for each type of layer."""

from tilegym.transformers.family import Family, window_by_layer


class Mellum(Family):
    name, prefix = "mellum", "Mellum"
    window = staticmethod(window_by_layer)
    norms_heads = ropes_by_layer = True


FAMILY = Mellum()
