"""GLM: RoPE on neighbouring pairs of half the features, and one layer for the gate and up."""

from tilegym.transformers import rope
from tilegym.transformers.family import Family
from tilegym.transformers.mlps import joined_mlp


class Glm(Family):
    name, prefix = "glm", "Glm"
    mlp = staticmethod(joined_mlp)
    rotation = ("apply_rotary_pos_emb", rope.by_pairs)


FAMILY = Glm()
