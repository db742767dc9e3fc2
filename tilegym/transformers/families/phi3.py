"""Phi-3 and Phi-4. One layer makes q, k and v, and one the gate and up; the engine takes views of them."""

from typing import TYPE_CHECKING, Any

from tilegym.transformers.family import Family, window_everywhere
from tilegym.transformers.mlps import joined_mlp
from tilegym.weights.projection import Projection

if TYPE_CHECKING:
    from tilegym.transformers.generation.reader import Reader


class Phi3(Family):
    name, prefix = "phi3", "Phi3"
    mlp, window = staticmethod(joined_mlp), staticmethod(window_everywhere)
    lacks = ("residual",)
    noise = (*Family.noise, "resid_pdrop")

    def drops_cache_after(self, config: Any) -> int | None:
        return config.original_max_position_embeddings

    def read_qkv(self, read: "Reader", module: Any) -> tuple[Projection, Projection, Projection]:
        joined, keys = read.projection(module.qkv_proj), module.num_key_value_heads * module.head_dim
        q, k, v = joined.split([joined.weight.out_features - 2 * keys, keys, keys])
        return q, k, v


FAMILY = Phi3()
