"""Granite: Llama with a factor on the embeddings, on each branch and on the logits."""

from typing import TYPE_CHECKING, Any

from tilegym.engine.layers import Decoder, Layer
from tilegym.transformers.family import Family

if TYPE_CHECKING:
    from tilegym.transformers.generation.reader import Reader


class Granite(Family):
    name, prefix = "granite", "Granite"
    lacks = ("residual",)

    def read_decoder(self, read: "Reader") -> Decoder:
        scales = read.body.embedding_multiplier, 1 / read.model.config.logits_scaling
        return super().read_decoder(read)._replace(input_scale=scales[0], logit_scale=scales[1])

    def read_layer(self, read: "Reader", layer: Any, index: int) -> Layer:
        return super().read_layer(read, layer, index)._replace(branch_scale=layer.residual_multiplier)


FAMILY = Granite()
