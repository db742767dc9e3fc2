"""Qwen2.5-VL. Its tower attends within windows, and has the text model's norms and a gated MLP."""

from tilegym.transformers.families.qwen2_vl import Qwen2VL


class Qwen2_5VL(Qwen2VL):
    name, prefix = "qwen2_5_vl", "Qwen2_5_VL"


FAMILY = Qwen2_5VL()
