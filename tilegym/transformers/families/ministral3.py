"""Ministral 3, whose queries grow with the position beyond the length that it was trained on."""

import importlib
from typing import TYPE_CHECKING, Any

from torch import Tensor

from tilegym.engine.layers import Decoder
from tilegym.engine.mixers import Rope
from tilegym.engine.mixers.attention import Attention
from tilegym.transformers.family import Family, window_everywhere

if TYPE_CHECKING:
    from tilegym.transformers.generation.reader import Reader


class Ministral3(Family):
    name, prefix = "ministral3", "Ministral3"
    window = staticmethod(window_everywhere)

    def read_decoder(self, read: "Reader") -> Decoder:
        decoder, scale_of = super().read_decoder(read), importlib.import_module(self.modeling).get_llama_4_attn_scale
        terms = [
            read.config.rope_parameters.get(x) for x in ("llama_4_scaling_beta", "original_max_position_embeddings")
        ]

        def rotary(positions: Tensor) -> list[Rope]:
            (table,) = decoder.rotary(positions)
            scales = scale_of(positions[None], *terms)[0, 0].to(table[0].dtype)
            return [table, (scales, scales)]

        return decoder._replace(rotary=rotary, closed_over=(*decoder.closed_over, *terms))

    def read_attention(self, read: "Reader", module: Any, index: int) -> Attention:
        return super().read_attention(read, module, index)._replace(query_scales=1)


FAMILY = Ministral3()
