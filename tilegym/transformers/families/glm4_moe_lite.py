"""GLM-4.7-Flash, which is built as DeepSeek-V3 is."""

from tilegym.transformers.families.deepseek_v3 import DeepseekV3


class Glm4MoeLite(DeepseekV3):
    name, prefix = "glm4_moe_lite", "Glm4MoeLite"


FAMILY = Glm4MoeLite()
