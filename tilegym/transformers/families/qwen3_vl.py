"""Qwen3-VL. Features from inside its tower are added after the first layers, by the model's own `forward`."""

from tilegym.transformers.families.qwen2_vl import QwenWithImages


class Qwen3VL(QwenWithImages):
    name, prefix = "qwen3_vl", "Qwen3VL"
    norms_heads = True


FAMILY = Qwen3VL()
