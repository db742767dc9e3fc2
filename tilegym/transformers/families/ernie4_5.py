"""ERNIE 4.5: Llama with RoPE on neighbouring pairs."""

from tilegym.transformers import rope
from tilegym.transformers.family import Family


class Ernie(Family):
    name, prefix = "ernie4_5", "Ernie4_5"
    rotation = ("apply_rotary_pos_emb", rope.by_pairs)


FAMILY = Ernie()
