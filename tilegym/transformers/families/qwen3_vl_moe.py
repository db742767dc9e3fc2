"""Qwen3-VL with experts."""

from tilegym.transformers.families.qwen3_vl import Qwen3VL


class Qwen3VLMoe(Qwen3VL):
    name, prefix = "qwen3_vl_moe", "Qwen3VLMoe"


FAMILY = Qwen3VLMoe()
