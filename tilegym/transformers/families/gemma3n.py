"""Gemma 3n: Gemma 4's shared keys and layer inputs, with several residual streams (AltUp) and sparse activations."""

import statistics
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from tilegym.engine.altup import AltUp, Laurel, Streams
from tilegym.engine.feed_forward import Mlp
from tilegym.engine.layers import Decoder, Layer
from tilegym.transformers.families.gemma4 import WithSharedKeys, read_layer_input
from tilegym.transformers.generation.obstacles import Obstacle, state_of

if TYPE_CHECKING:
    from tilegym.transformers.generation.reader import Reader

_SPARSE = "there is no kernel for an activation that keeps only the largest gates"
_ALTUP_METHODS = ("predict", "correct", "compute_router_modalities", "scale_corrected_output")


class Gemma3n(WithSharedKeys):
    name, prefix = "gemma3n", "Gemma3n"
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
        decoder, body, listed = super().read_decoder(read), read.body, read.config.vocab_size_per_layer_input
        if body.training and read.config.altup_coef_clip is not None:
            raise Obstacle("the model is in training mode, in which AltUp clips its weights", "call model.eval()")

        def layer_inputs(tokens: Tensor, embeddings: Tensor) -> Tensor:
            return body.project_per_layer_inputs(embeddings, body.get_per_layer_inputs(tokens * (tokens < listed)))

        read.weight(body.embed_tokens_per_layer)
        records = (
            read.unadapted_projection(body.per_layer_model_projection),
            read.norm(body.per_layer_projection_norm),
        )
        scales = (read.small_tensor(body, f"per_layer_{name}_scale") for name in ("projection", "input"))
        state = (*decoder.closed_over, *state_of(body.embed_tokens_per_layer), *records, *scales, listed)
        ways = (tuple(map(read.projection, x)) for x in (body.altup_projections, body.altup_unembed_projections))
        decoder = decoder._replace(layer_inputs=layer_inputs, streams=Streams(*ways), closed_over=state)
        return decoder if body is read.model.model else _with_embedders(read, decoder)

    def read_layer(self, read: "Reader", layer: Any, index: int) -> Layer:
        own_input, altup = read_layer_input(read, layer), _read_altup(read, layer)
        return super().read_layer(read, layer, index)._replace(own_input=own_input, altup=altup)

    def read_mlp(self, read: "Reader", module: Any) -> Mlp:
        if not read.of_kind(module, "MLP").activation_sparsity:
            return super().read_mlp(read, module)
        read.check_method(module, "_gaussian_topk")
        gate, up, down = (read.projection(getattr(module, name)) for name in self.mlp_projections)
        return Mlp(gate, up, down, read.activation(module))


def _read_altup(read: "Reader", layer: Any) -> AltUp:
    module, laurel = read.of_kind(layer.altup, "AltUp"), read.of_kind(layer.laurel, "LaurelBlock")
    for name in _ALTUP_METHODS:
        read.check_method(module, name)
    low_rank = map(read.projection, (laurel.linear_left, laurel.linear_right))
    return AltUp(
        read.config.altup_active_idx,
        read.norm(module.router_norm),
        read.projection(module.modality_router),
        read.small_tensor(module, "router_input_scale"),
        read.projection(module.prediction_coefs),
        read.projection(module.correction_coefs),
        read.weight(module, "correct_output_scale") if read.config.altup_correct_scale else None,
        Laurel(next(low_rank), next(low_rank), read.norm(laurel.post_laurel_norm)),
        _read_cutoff(read, layer.mlp),
    )


def _read_cutoff(read: "Reader", mlp: Any) -> Tensor | float | None:
    if not mlp.activation_sparsity:
        return None
    if hasattr(mlp, "std_multiplier"):  # transformers 5.17 works it out in each call
        return read.small_tensor(mlp, "std_multiplier")
    return statistics.NormalDist().inv_cdf(mlp.activation_sparsity)


def _with_embedders(read: "Reader", decoder: Decoder) -> Decoder:
    """The last tokens of the vocabulary are the towers', and have embeddings of their own."""
    embed, embedders = decoder.embed, (read.model.model.embed_vision, read.model.model.embed_audio)
    state = list(decoder.closed_over)
    for module in embedders:
        read.weight(module.embedding)
        state += (*state_of(module), read.unadapted_projection(module.embedding_projection))
        state += (read.norm(module.hard_embedding_norm), read.bare_eps(module.embedding_post_projection_norm))

    def embed_any(tokens: Tensor) -> Tensor:
        embeddings = embed(tokens)
        for module in embedders:  # the later has the higher tokens
            own = module(input_ids=tokens.clamp(module.vocab_offset, module.vocab_offset + module.vocab_size - 1))
            embeddings = torch.where(tokens[:, None] >= module.vocab_offset, own, embeddings)
        return embeddings

    return decoder._replace(embed=embed_any, closed_over=tuple(state))


FAMILY = Gemma3n()
