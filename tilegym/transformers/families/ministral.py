"""The first Ministral: Mistral with a sliding window in only some layers."""

from tilegym.transformers.family import Family, window_by_layer


class Ministral(Family):
    name, prefix = "ministral", "Ministral"
    window = staticmethod(window_by_layer)
    has_plain_attention = True


FAMILY = Ministral()
