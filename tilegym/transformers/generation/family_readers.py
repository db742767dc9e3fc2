"""Reading the families whose layers are laid out in a way of their own."""

from typing import Any

from torch import nn

from tilegym.transformers.families import Family
from tilegym.transformers.generation.obstacles import Obstacle
from tilegym.transformers.generation.reading import Reader, state_of
from tilegym.transformers.generation.records import (
    Attention,
    Decoder,
    Experts,
    Layer,
    LayerInput,
    Linear,
    Mlp,
    Norm,
    SideExperts,
)
from tilegym.transformers.layers import norm_terms


def read_decoder(model: Any, family: Family) -> Decoder:
    return _READERS.get(family.name, Reader)(model, family).decoder()


class _Mixtral(Reader):
    noise = (*Reader.noise, "router_jitter_noise")


class _Phi3(Reader):
    """One layer makes q, k and v, and one the gate and up. The step takes views of their weights."""

    noise = (*Reader.noise, "resid_pdrop")

    def decoder(self) -> Decoder:
        decoder = super().decoder()
        if 2 * self.body.rotary_emb.inv_freq.numel() != decoder.layers[0].attention.head_dim:
            raise Obstacle("RoPE turns only a part of each head", "take a model with partial_rotary_factor=1")
        return decoder._replace(longest_prompt=self.config.original_max_position_embeddings)

    def qkv(self, module: Any) -> tuple[Linear, Linear, Linear]:
        joined, keys = self.linear(module.qkv_proj), module.num_key_value_heads * module.head_dim
        q, k, v = _split(joined, [len(joined.weight) - 2 * keys, keys, keys])
        return q, k, v

    def mlp(self, module: Any) -> Mlp:
        self.check_swapped(module)
        joined = self.linear(module.gate_up_proj)
        gate, up = _split(joined, [len(joined.weight) // 2] * 2)
        return Mlp(gate, up, self.linear(module.down_proj), self.activation(module))


class _Olmoe(Reader):
    def attention(self, module: Any, index: int) -> Attention:
        attention = super().attention(module, index)
        return attention._replace(projection_norms=self.head_norms(module, index), clip=self.config.clip_qkv)


class _Olmo3(Reader):
    """Its norms come only after the branches."""

    def layer(self, layer: Any, index: int) -> Layer:
        self.check_layer(layer)
        attention = self.attention(layer.self_attn, index)
        attention = attention._replace(projection_norms=self.head_norms(layer.self_attn, index))
        first, second = self.norm(layer.post_attention_layernorm), self.norm(layer.post_feedforward_layernorm)
        return Layer(None, attention, first, None, self.mlp(layer.mlp), second)


class _GptOss(Reader):
    def attention(self, module: Any, index: int) -> Attention:
        return super().attention(module, index)._replace(sinks=self.weight(module, "sinks"))

    def feed_forward(self, block: Any) -> Experts:
        """The softmax of the top logits is the top of the softmax, normalised."""
        router = self.of_kind(self.of_kind(block, "MLP").router, "TopKRouter")
        return self.experts(block.experts, Linear(self.weight(router), self.weight(router, "bias")), router.top_k, True)


class _Gemma4(Reader):
    def decoder(self) -> Decoder:
        decoder, body, config = super().decoder(), self.body, self.model.config
        decoder = decoder._replace(softcap=self.config.final_logit_softcapping)
        if body is not self.model.model:
            placeholders = (config.image_token_id, config.video_token_id, config.audio_token_id)
            pairs = ((token, self.config.pad_token_id) for token in placeholders if token is not None)
            decoder = decoder._replace(embedded_as=tuple(pairs))
        if not body.hidden_size_per_layer_input:
            return decoder
        self.weight(body.embed_tokens_per_layer)
        records = (self.linear(body.per_layer_model_projection), self.norm(body.per_layer_projection_norm))
        scales = (body.per_layer_model_projection_scale, body.per_layer_input_scale)
        state = (*decoder.module_state, *state_of(body.embed_tokens_per_layer), *records, *scales)
        return decoder._replace(layer_embedder=body, module_state=state)

    def layer(self, layer: Any, index: int) -> Layer:
        own_input = None
        if layer.hidden_size_per_layer_input:
            gate, out = self.linear(layer.per_layer_input_gate), self.linear(layer.per_layer_projection)
            own_input = LayerInput(gate, self.activation(layer), out, self.norm(layer.post_per_layer_input_norm))
        side_experts = self.side_experts(layer) if layer.enable_moe_block else None
        if (layer.layer_scalar.dtype, layer.layer_scalar.device) != (self.first.dtype, self.first.device):
            raise Obstacle(
                f"{self.names[layer]}.layer_scalar has another dtype or device than the weights",
                "move the whole model with .to()",
            )
        extras = {"side_experts": side_experts, "own_input": own_input, "scale": layer.layer_scalar.detach()}
        return super().layer(layer, index)._replace(**extras)

    def attention(self, module: Any, index: int) -> Attention:
        attention = super().attention(module, index)
        if module.is_kv_shared_layer:
            return attention._replace(cache=self.owner_of_keys(module, index))
        return attention._replace(value_eps=self.eps(module.v_norm))

    def qkv(self, module: Any) -> tuple[Linear, Linear | None, Linear | None]:
        q = self.linear(module.q_proj)
        if module.is_kv_shared_layer:
            return q, None, None
        return q, self.linear(module.k_proj), None if module.v_proj is None else self.linear(module.v_proj)

    def head_norms(self, module: Any, index: int) -> tuple[Norm, Norm]:
        return self.norm(module.q_norm), self.norm(self.body.layers[self.owner_of_keys(module, index)].self_attn.k_norm)

    def owner_of_keys(self, module: Any, index: int) -> int:
        for owner in reversed(range(index + 1)):
            other = self.body.layers[owner].self_attn
            if other.layer_type == module.layer_type and not other.is_kv_shared_layer:
                return owner
        raise Obstacle(f"{self.names[module]} takes its keys from another model", "generate with that model")

    def side_experts(self, layer: Any) -> SideExperts:
        router = self.of_kind(layer.router, "Router")
        return SideExperts(
            Norm(self.weight(router, "scale"), self.eps(router.norm), 0.0),
            router.scalar_root_size,
            self.weight(router, "per_expert_scale"),
            self.norm(layer.pre_feedforward_layernorm_2),
            self.experts(layer.experts, self.linear(router.proj), self.config.top_k_experts, True),
            self.norm(layer.post_feedforward_layernorm_2),
            self.norm(layer.post_feedforward_layernorm_1),
        )

    def eps(self, norm: nn.Module) -> float:
        """Of a norm that has no weight."""
        self.check_swapped(norm)
        weight, eps, _ = norm_terms(norm)
        if weight is not None:
            raise self.foreign_layer(norm)
        return eps


def _split(layer: Linear, sizes: list[int]) -> list[Linear]:
    biases = [None] * len(sizes) if layer.bias is None else layer.bias.split(sizes)
    return [Linear(*part) for part in zip(layer.weight.split(sizes), biases, strict=True)]


_READERS: dict[str, type[Reader]] = {
    "gemma4": _Gemma4,
    "gpt_oss": _GptOss,
    "mixtral": _Mixtral,
    "olmo3": _Olmo3,
    "olmoe": _Olmoe,
    "phi3": _Phi3,
}
