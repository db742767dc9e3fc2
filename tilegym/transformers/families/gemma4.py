"""Gemma 4: layers that share keys, an embedding for each layer, and experts beside the MLP."""

from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from tilegym.engine.feed_forward import Router, SideExperts
from tilegym.engine.layers import Decoder, Layer, LayerInput
from tilegym.engine.mixers.attention import Attention
from tilegym.transformers import rope
from tilegym.transformers.family import Family, window_by_layer, with_substitutes
from tilegym.transformers.generation.obstacles import Obstacle, state_of
from tilegym.transformers.layers import olmo_norm
from tilegym.weights.norm import Norm
from tilegym.weights.projection import Projection

if TYPE_CHECKING:
    from tilegym.transformers.generation.reader import Reader


class WithSharedKeys(Family):
    """What Gemma 3n has too."""

    norm, window = staticmethod(olmo_norm), staticmethod(window_by_layer)
    rotation = ("apply_rotary_pos_emb", rope.of_one_tensor)
    lacks = ("residual",)
    is_multimodal = norms_heads = ropes_by_layer = is_sandwich = True
    has_uniform_layers = False

    def read_decoder(self, read: "Reader") -> Decoder:
        return super().read_decoder(read)._replace(softcap=read.config.final_logit_softcapping)

    def read_attention(self, read: "Reader", module: Any, index: int) -> Attention:
        attention = super().read_attention(read, module, index)
        if module.is_kv_shared_layer:
            return attention._replace(layer=self._owner_of_keys(read, module, index))
        return attention._replace(value_eps=read.bare_eps(module.v_norm), lends=read.config.num_kv_shared_layers > 0)

    def read_qkv(self, read: "Reader", module: Any) -> tuple[Projection, Projection | None, Projection | None]:
        q = read.projection(module.q_proj)
        if module.is_kv_shared_layer:
            return q, None, None
        return q, read.projection(module.k_proj), None if module.v_proj is None else read.projection(module.v_proj)

    def read_head_norms(self, read: "Reader", module: Any, index: int) -> tuple[Norm, Norm]:
        owner = read.body.layers[self._owner_of_keys(read, module, index)].self_attn
        return read.norm(module.q_norm), read.norm(owner.k_norm)

    def _owner_of_keys(self, read: "Reader", module: Any, index: int) -> int:
        for owner in reversed(range(index + 1)):
            other = read.body.layers[owner].self_attn
            if other.layer_type == module.layer_type and not other.is_kv_shared_layer:
                return owner
        raise Obstacle(f"{read.name(module)} takes its keys from another model", "generate with that model")


class Gemma4(WithSharedKeys):
    name, prefix = "gemma4", "Gemma4"
    twin_sizes: ClassVar = {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 16, "top_k_experts": 2}

    def read_decoder(self, read: "Reader") -> Decoder:
        decoder, body, config = super().read_decoder(read), read.body, read.model.config
        if getattr(body, "hidden_size_per_layer_input", 0):

            def layer_inputs(tokens: Tensor, embeddings: Tensor) -> Tensor:
                return body.project_per_layer_inputs(embeddings, body.get_per_layer_inputs(tokens, None))

            read.weight(body.embed_tokens_per_layer)
            records = (
                read.unadapted_projection(body.per_layer_model_projection),
                read.norm(body.per_layer_projection_norm),
            )
            scales = (body.per_layer_model_projection_scale, body.per_layer_input_scale)
            state = (*decoder.closed_over, *state_of(body.embed_tokens_per_layer), *records, *scales)
            decoder = decoder._replace(layer_inputs=layer_inputs, closed_over=state)
        if body is read.model.model:
            return decoder
        placeholders = {config.image_token_id, config.video_token_id, config.audio_token_id} - {None}
        return with_substitutes(decoder, dict.fromkeys(sorted(placeholders), read.config.pad_token_id))

    def read_layer(self, read: "Reader", layer: Any, index: int) -> Layer:
        described = super().read_layer(read, layer, index)
        own_input = read_layer_input(read, layer) if getattr(layer, "hidden_size_per_layer_input", 0) else None
        side_experts = self._side_experts(read, layer) if getattr(layer, "enable_moe_block", False) else None
        scale = read.small_tensor(layer, "layer_scalar", read.dtype)
        return described._replace(side_experts=side_experts, own_input=own_input, scale=scale)

    def _side_experts(self, read: "Reader", layer: Any) -> SideExperts:
        router = read.of_kind(layer.router, "Router")
        routing = Router(read.projection(router.proj), read.config.top_k_experts, (("normalize", True),))
        return SideExperts(
            Norm(read.weight(router, "scale"), read.bare_eps(router.norm)),
            router.scalar_root_size,
            read.weight(router, "per_expert_scale"),
            read.norm(layer.pre_feedforward_layernorm_2),
            read.experts(layer.experts, routing),
            read.norm(layer.post_feedforward_layernorm_2),
            read.norm(layer.post_feedforward_layernorm_1),
        )


def read_layer_input(read: "Reader", layer: Any) -> LayerInput:
    gate, out = read.projection(layer.per_layer_input_gate), read.projection(layer.per_layer_projection)
    return LayerInput(gate, read.activation(layer), out, read.norm(layer.post_per_layer_input_norm))


FAMILY = Gemma4()
