"""Gemma 3n. Its several residual streams (AltUp) and its sparse activations stay stock, and keep it off the engine."""

from typing import TYPE_CHECKING, Any, ClassVar

from tilegym.engine.layers import Decoder
from tilegym.transformers import rope
from tilegym.transformers.family import Family, window_by_layer
from tilegym.transformers.generation.obstacles import NO_REMEDY, Obstacle
from tilegym.transformers.layers import olmo_norm

if TYPE_CHECKING:
    from tilegym.transformers.generation.reader import Reader


class Gemma3n(Family):
    name, prefix = "gemma3n", "Gemma3n"
    norm, window = staticmethod(olmo_norm), staticmethod(window_by_layer)
    rotation = ("apply_rotary_pos_emb", rope.of_one_tensor)
    lacks = ("residual",)
    is_multimodal, has_uniform_layers = True, False
    twin_sizes: ClassVar = {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 16, "laurel_rank": 8}
    twin_embedders = ("embed_vision", "embed_audio")

    def obstacle(self, part: str, module: Any) -> str | None:
        return _SPARSE if part == "mlp" and module.activation_sparsity else None

    def shrink_twin(self, text: dict[str, Any]) -> None:
        """Four layers have every kind. Through all of them, AltUp would magnify rounding past the tolerance."""
        sparsity = text["activation_sparsity_pattern"]
        text |= {"num_hidden_layers": 4, "layer_types": 2 * ["sliding_attention", "full_attention"]}
        text |= {"num_kv_shared_layers": 2 * bool(text["num_kv_shared_layers"])}
        text |= {"activation_sparsity_pattern": 2 * [max(sparsity), min(sparsity)]}

    def read_decoder(self, read: "Reader") -> Decoder:
        raise Obstacle("the engine has one residual stream, and no AltUp", NO_REMEDY)


_SPARSE = "there is no kernel for an activation that keeps only the largest gates"

FAMILY = Gemma3n()
