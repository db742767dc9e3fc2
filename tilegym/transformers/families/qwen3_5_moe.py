"""Qwen3.5 with Qwen2's experts, of which a gated one is shared."""

from tilegym.transformers.families.qwen2_moe import WithSharedExpert
from tilegym.transformers.families.qwen3_5 import Qwen3_5


class Qwen3_5Moe(WithSharedExpert, Qwen3_5):
    name, prefix = "qwen3_5_moe", "Qwen3_5Moe"


FAMILY = Qwen3_5Moe()
