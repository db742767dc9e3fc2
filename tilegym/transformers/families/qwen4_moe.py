"""Qwen4 with experts, and with embeddings of n-grams in some layers."""

from typing import Any

from tilegym.transformers.families.qwen4 import Qwen4


class Qwen4Moe(Qwen4):
    name, prefix = "qwen4_moe", "Qwen4Moe"

    def shrink_twin(self, text: dict[str, Any]) -> None:
        """Nothing in those embeddings is swapped, and they have millions of rows."""
        text["ple_layer_ids"] = None


FAMILY = Qwen4Moe()
