"""What most model families have in common. A file in `families/` subclasses this, and says only what differs.

The attributes tell `patch` what to swap; the family's `forward` methods stay transformers' own. The `read_` methods
describe a model to the engine. `self_check.py` holds both to the model's own code.
"""

import functools
import importlib
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from tilegym.engine.feed_forward import Experts, Mlp, Router
from tilegym.engine.layers import Decoder, Layer, LayerNorm
from tilegym.engine.mixers import Mixer, Rope
from tilegym.engine.mixers.attention import Attention
from tilegym.transformers import rope
from tilegym.transformers.forwards import Forward
from tilegym.transformers.generation.obstacles import Obstacle, state_of
from tilegym.transformers.layers import llama_norm
from tilegym.transformers.mlps import gated_mlp, joined_mlp
from tilegym.transformers.rebinding import Replacements
from tilegym.weights.norm import Norm
from tilegym.weights.projection import Projection

if TYPE_CHECKING:  # it imports transformers
    from tilegym.transformers.generation.reader import Reader

HEADS = ("ForCausalLM", "ForConditionalGeneration")
RECURRENT_MIXERS = ("GatedDeltaNet", "ShortConv")
NO_TURN = -1  # as an attention's `rope`: a table that leaves q and k as they are


def no_window(config: Any, layer: int) -> int | None:
    return None


def window_everywhere(config: Any, layer: int) -> int | None:
    return config.sliding_window


def window_by_layer(config: Any, layer: int) -> int | None:
    return config.sliding_window if config.layer_types[layer] == "sliding_attention" else None


class Family:
    name: str  # its folder in `transformers.models`, and its `model_type`
    prefix: str  # of its classes: `<prefix>RMSNorm`, `<prefix>MLP` or `<prefix>TextMLP`, and so on
    is_multimodal = False  # its text model then has the `model_type` `<name>_text`
    other_classes: ClassVar[Mapping[str, str]] = {}  # by kind, one whose name lacks the prefix
    has_packed_tower = False  # Qwen's vision tower, which takes all the images' patches in one row
    has_open_prefix = False  # a prompt's tokens may see ahead, so the model's own `forward` reads it

    norm: Forward = staticmethod(llama_norm)
    mlp: Forward = staticmethod(gated_mlp)
    rotation: tuple[str, Callable[..., Any]] = ("apply_rotary_pos_emb", rope.by_halves)  # a global, and ours for it
    recurrences: ClassVar[Replacements] = {}
    lacks: tuple[str, ...] = ()  # parts whose classes have another structure here
    window: Callable[[Any, int], int | None] = staticmethod(no_window)  # as the family's masks have it
    joins_projections = True  # in training: q, k and v come from one input, and are not changed in place
    has_plain_attention = False  # it is projections, head norms, RoPE by halves and attention, and no more
    is_inferred = False  # from its classes, for want of a file
    doubts: Mapping[str, str] = {}  # by part: why it stays stock, whatever the self-check finds

    has_uniform_layers = True  # Llama's ops, in one size, which `tilegym tune --model` counts on
    norms_heads = False  # of q and k, before RoPE
    ropes_by_layer = False  # a table for each type of layer
    caches_pairs_apart = False  # of a latent's rotary key: its even features, and then its odd ones
    is_sandwich = False  # a norm after each branch too, and logits that may be capped
    noise: tuple[str, ...] = ("attention_dropout",)  # settings that make training mode random
    final_norm, attention_out, feed_forward = "norm", "o_proj", "mlp"
    mlp_projections = ("gate_proj", "up_proj", "down_proj")
    twin_sizes: ClassVar[Mapping[str, int]] = {}  # for the self-check, besides the usual ones
    twin_embedders: tuple[str, ...] = ()  # modules beside the text model that run on text too

    @property
    def modeling(self) -> str:
        return f"transformers.models.{self.name}.modeling_{self.name}"

    def has(self, module: nn.Module, *kinds: str) -> bool:
        return self.class_of(module, *kinds) is not None

    def class_of(self, module: nn.Module, *kinds: str) -> type | None:
        """Matched by name, as other libraries rebind the classes in the modeling module."""
        kind: Any = type(module)
        return _class_among(kind, self, kinds)

    def modules(self, model: nn.Module, *kinds: str) -> list[nn.Module]:
        return [module for module in model.modules() if self.has(module, *kinds)]

    def for_config(self, config: Any) -> "Family":
        """A model around another family's text model differs with that."""
        return self

    def obstacle(self, part: str, module: Any) -> str | None:
        """Why this part of this module stays stock."""
        return None

    def unchecked_parts(self, ran: Collection[type]) -> dict[str, str]:
        """By part: why it stays stock, if the twin ran only these classes."""
        return {}

    def head_for(self, model: nn.Module) -> tuple[type, Any]:
        """The class and the config of the twin of a model that has no language model's head."""
        attention: Any = self.modules(model, "Attention")[-1]
        return getattr(importlib.import_module(self.modeling), f"{self.prefix}ForCausalLM"), attention.config

    def shrink_twin(self, text: dict[str, Any]) -> None:
        """Fit the settings that `twin_sizes` cannot give to the twin's other sizes."""

    def read_decoder(self, read: "Reader") -> Decoder:
        body, config = read.body, read.config
        layers = tuple(self.read_layer(read, x, i) for i, x in enumerate(body.layers[: config.num_hidden_layers]))
        if body.training and any(getattr(config, name) for name in self.noise):
            raise Obstacle("the model is in training mode, with dropout", "call model.eval()")
        rotary_module = self.rotary_of(body)
        table, kinds = read.weight(body.embed_tokens), self._rope_kinds(config)
        needs_no_turn = any(getattr(layer.mixer, "rope", 0) == NO_TURN for layer in layers)

        def rotary(positions: Tensor) -> list[Rope]:
            tables = [self.rope_tables(rotary_module, table, positions, *kind) for kind in kinds]
            return [*tables, rope.no_turn(tables[0][0])] if needs_no_turn else tables

        scaling = rope.scaling_of(rotary_module)
        state = (*state_of(body.embed_tokens), *(() if scaling else state_of(rotary_module)))
        softcap = getattr(read.model.config, "final_logit_softcapping", None) if self.is_sandwich else None
        ending = (
            self.read_final_norm(read, getattr(body, self.final_norm)),
            read.projection(read.model.lm_head),
            softcap,
        )
        return Decoder(body.embed_tokens, len(table), rotary, scaling, layers, *ending, closed_over=state)

    def read_final_norm(self, read: "Reader", module: Any) -> Norm | LayerNorm:
        return read.norm(module)

    def rotary_of(self, body: Any) -> nn.Module:
        return body.rotary_emb

    def rope_tables(self, rotary: nn.Module, like: Tensor, positions: Tensor, *layer_type: str) -> Rope:
        cos, sin = rotary(like, positions[None], *layer_type)
        return cos[0], sin[0]

    def drops_cache_after(self, config: Any) -> int | None:
        """The length past which the model's `generate` throws its cache away, once."""
        return None

    def read_layer(self, read: "Reader", layer: Any, index: int) -> Layer:
        read.check_layer(layer, is_swapped="residual" not in self.lacks)
        first, second = read.norm(layer.input_layernorm), read.norm(layer.post_attention_layernorm)
        mixer, mlp = (
            self.read_mixer(read, layer, index),
            self.read_feed_forward(read, getattr(layer, self.feed_forward)),
        )
        if not self.is_sandwich:
            return Layer(first, mixer, None, second, mlp, None)
        around_mlp = read.norm(layer.pre_feedforward_layernorm), read.norm(layer.post_feedforward_layernorm)
        return Layer(first, mixer, second, around_mlp[0], mlp, around_mlp[1])

    def read_mixer(self, read: "Reader", layer: Any, index: int) -> Mixer:
        return self.read_attention(read, layer.self_attn, index)

    def read_attention(self, read: "Reader", module: Any, index: int) -> Attention:
        read.check_attention(module, index, self.has_open_prefix)
        norms = self.read_head_norms(read, module, index) if self.norms_heads else None
        table = self._rope_kinds(read.config).index((read.config.layer_types[index],)) if self.ropes_by_layer else 0
        (q, k, v), out = self.read_qkv(read, module), read.projection(getattr(module, self.attention_out))
        window = self.window(read.config, index)
        attention = Attention(q, k, v, out, index, module.head_dim, module.scaling, window, table)
        attention = attention._replace(interleaved=self.rotation[1] in (rope.by_pairs, rope.by_doubled_pairs))
        return with_head_norms(attention, norms)

    def read_qkv(self, read: "Reader", module: Any) -> tuple[Projection, Projection | None, Projection | None]:
        return read.projection(module.q_proj), read.projection(module.k_proj), read.projection(module.v_proj)

    def read_head_norms(self, read: "Reader", module: Any, index: int) -> tuple[Norm, Norm]:
        return read.norm(module.q_norm), read.norm(module.k_norm)

    def read_feed_forward(self, read: "Reader", block: Any) -> Mlp | Experts:
        is_sparse = self.has(block, "SparseMoeBlock", "SparseMoEBlock", "Moe", "MoE")
        return self.read_experts(read, block) if is_sparse else self.read_mlp(read, block)

    def read_mlp(self, read: "Reader", module: Any) -> Mlp:
        read.check_swapped(module)
        if self.mlp is joined_mlp:
            joined = read.projection(module.gate_up_proj)
            gate, up = joined.split([joined.weight.out_features // 2] * 2)
            return Mlp(gate, up, read.projection(module.down_proj), read.activation(module))
        gate, up, down = (read.projection(getattr(module, name)) for name in self.mlp_projections)
        return Mlp(gate, up, down, read.activation(module))

    def read_experts(self, read: "Reader", block: Any) -> Experts:
        gate = read.of_kind(block.gate, "TopKRouter")
        options = (("normalize", bool(getattr(gate, "norm_topk_prob", True))),)
        return read.experts(block.experts, Router(read.bare_projection(gate), gate.top_k, options))

    def _rope_kinds(self, config: Any) -> list[tuple[str, ...]]:
        return [(name,) for name in dict.fromkeys(config.layer_types)] if self.ropes_by_layer else [()]


class AroundText(Family):
    """Towers before another family's text model, which is the next base. Only the head and its `Model` are its own."""

    own_prefix: str

    @property
    def modeling(self) -> str:
        return f"transformers.models.{self.prefix.lower()}.modeling_{self.prefix.lower()}"

    def class_of(self, module: nn.Module, *kinds: str) -> type | None:
        home = f"transformers.models.{self.name}.modeling_{self.name}"
        names = [self.own_prefix + kind for kind in kinds if kind in ("Model", *HEADS)]
        own = (cls for cls in type(module).__mro__ if cls.__module__ == home and cls.__name__ in names)
        return next(own, None) or super().class_of(module, *kinds)


def with_head_norms(attention: Attention, norms: tuple[Norm, Norm] | None) -> Attention:
    if norms is not None and norms[0].eps != norms[1].eps:
        raise Obstacle(f"the norms of q and k differ in eps in layer {attention.layer}", "give them one eps")
    return attention._replace(head_norms=norms)


def with_substitutes(decoder: Decoder, substitutes: Mapping[int, int]) -> Decoder:
    """Some tokens, such as an image's placeholder, take another's embedding."""

    def substitute(tokens: Tensor) -> Tensor:
        for token, other in substitutes.items():
            tokens = torch.where(tokens == token, other, tokens)
        return tokens

    embed, inputs = decoder.embed, decoder.layer_inputs
    return decoder._replace(
        embed=lambda tokens: embed(substitute(tokens)),
        layer_inputs=inputs and (lambda tokens, embeddings: inputs(substitute(tokens), embeddings)),
        closed_over=(*decoder.closed_over, *substitutes.items()),
    )


@functools.lru_cache(1024)
def _class_among(kind: type, family: Family, kinds: tuple[str, ...]) -> type | None:
    names = [family.prefix + infix + end for end in kinds for infix in ("", "Text")]
    names += [family.other_classes[end] for end in kinds if end in family.other_classes]
    return next((cls for cls in kind.__mro__ if cls.__name__ in names and cls.__module__ == family.modeling), None)
