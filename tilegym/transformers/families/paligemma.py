"""PaliGemma: a vision tower before Gemma or Gemma 2. Its prompt's tokens all see each other."""

import inspect
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from tilegym.engine.layers import Decoder
from tilegym.engine.mixers import Rope
from tilegym.transformers.families.gemma import Gemma
from tilegym.transformers.families.gemma2 import Gemma2
from tilegym.transformers.family import AroundText, Family, with_substitutes

if TYPE_CHECKING:
    from tilegym.transformers.generation.reader import Reader


class _AroundGemma(AroundText):
    name, own_prefix, has_open_prefix = "paligemma", "PaliGemma", True

    def for_config(self, config: Any) -> Family:
        return _SECOND if config.text_config.model_type == "gemma2" else FAMILY

    def rope_tables(self, rotary: nn.Module, like: Tensor, positions: Tensor, *layer_type: str) -> Rope:
        """It counts from 1."""
        return super().rope_tables(rotary, like, positions + 1)

    def read_decoder(self, read: "Reader") -> Decoder:
        decoder, image, cap = super().read_decoder(read), read.model.config.image_token_id, "final_logit_softcapping"
        if cap in inspect.unwrap(type(read.model).forward).__code__.co_consts:  # transformers 5.17 leaves it out
            decoder = decoder._replace(softcap=getattr(read.config, cap, None))
        return with_substitutes(decoder, {image: 0}) if image >= decoder.vocabulary else decoder


class PaliGemma(_AroundGemma, Gemma):
    pass


class PaliGemma2(_AroundGemma, Gemma2):
    pass


FAMILY, _SECOND = PaliGemma(), PaliGemma2()
