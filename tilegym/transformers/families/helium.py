"""Helium: Llama with RoPE on neighbouring pairs, and norms that round once."""

from tilegym.transformers import rope
from tilegym.transformers.family import Family
from tilegym.transformers.layers import olmo_norm


class Helium(Family):
    name, prefix = "helium", "Helium"
    norm = staticmethod(olmo_norm)
    rotation = ("apply_rotary_pos_emb", rope.by_pairs)


FAMILY = Helium()
