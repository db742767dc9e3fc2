"""Mistral 3: Pixtral's vision tower before Mistral or Ministral 3."""

from typing import Any

from tilegym.transformers.families.ministral3 import Ministral3
from tilegym.transformers.families.mistral import Mistral
from tilegym.transformers.family import AroundText, Family


class _AroundMistral(AroundText):
    name, own_prefix = "mistral3", "Mistral3"

    def for_config(self, config: Any) -> Family:
        return _SECOND if config.text_config.model_type == "ministral3" else FAMILY


class OnMistral(_AroundMistral, Mistral):
    pass


class OnMinistral3(_AroundMistral, Ministral3):
    pass


FAMILY, _SECOND = OnMistral(), OnMinistral3()
