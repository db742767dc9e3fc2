"""Qwen4: Qwen3.5's layers between gated residual streams. An indexer chooses the keys that a query attends to."""

from typing import TYPE_CHECKING, Any, ClassVar

from tilegym.engine.layers import Decoder
from tilegym.transformers.families.qwen3_5 import Qwen3_5
from tilegym.transformers.generation.obstacles import NO_REMEDY, Obstacle

if TYPE_CHECKING:
    from tilegym.transformers.generation.reader import Reader


class Qwen4(Qwen3_5):
    name, prefix = "qwen4", "Qwen4"
    lacks = ("residual", "masks")
    twin_sizes: ClassVar = {**Qwen3_5.twin_sizes, "hc_lowrank": 8, "indexer_head_dim": 32}

    def obstacle(self, part: str, module: Any) -> str | None:
        if part == "attention":
            return "there is no kernel for attention to the keys that an indexer chooses"
        return "the gated residual norms its streams apart" if part == "rms_norm" and module.group_size else None

    def read_decoder(self, read: "Reader") -> Decoder:
        raise Obstacle("the engine has no gated residual and no indexer", NO_REMEDY)


FAMILY = Qwen4()
