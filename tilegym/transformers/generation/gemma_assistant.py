"""Reading a Gemma 4 assistant into a draft head. It needs no patch or self-check, as a wrong guess is harmless."""

import functools
from typing import Any

from torch import Tensor

from tilegym.engine.drafts.checker import Checker
from tilegym.engine.drafts.costs import Costs
from tilegym.engine.drafts.drafter import Drafter
from tilegym.engine.drafts.head import Clusters, Head, HeadDrafter, Onlooker
from tilegym.engine.feed_forward import Mlp
from tilegym.engine.layers import Decoder, Layer
from tilegym.engine.mixers import Rope
from tilegym.transformers.generation.obstacles import (
    RESTORE_CODE,
    Obstacle,
    check_attachments,
    may_have_attachments,
    state_of,
)
from tilegym.transformers.generation.reader import ONE_KIND, Reader
from tilegym.transformers.generation.reading import fingerprint, modules_of
from tilegym.transformers.generation.request import Request
from tilegym.transformers.generation.rows import Result
from tilegym.transformers.generation.sources import Source
from tilegym.transformers.generation.state import Engine
from tilegym.transformers.layers import norm_terms
from tilegym.transformers.rope import scaling_of
from tilegym.weights.norm import Norm


def is_gemma_assistant(model: Any) -> bool:
    return type(model).__name__.startswith(("Gemma4Assistant", "Gemma4UnifiedAssistant"))


class GemmaAssistant(Source):
    def __init__(self, longest: int, is_constant: bool, model: Any, engine: Engine, assistant: Any) -> None:
        super().__init__(longest, is_constant)
        if not type(model).__name__.startswith("Gemma4"):
            raise Obstacle("the assistant is Gemma 4's, and the model is not", "use a plain language model")
        try:
            self._head = _read_head(Reader(assistant, lambda *_: True), model, engine)
        except AttributeError as error:
            raise Obstacle(f"the assistant is not laid out as transformers has it: {error}", RESTORE_CODE) from error
        self._costs = Costs.of(self._head.decoder, engine.runner.memory, 0)

    def cost(self, request: Request, count: int) -> float:
        return count * self._costs.step(len(request.mask), 2)  # its attention has as many launches as a check's

    def drafter(self, request: Request, first: Result, checker: Checker, widest: int) -> Drafter:
        return HeadDrafter(self._head, repr(fingerprint(self._head)), checker)


def _read_head(read: Reader, model: Any, engine: Engine) -> Head:
    assistant, body, target = read.model, read.body, engine.verify()
    if (read.device, read.dtype) != (engine.runner.device, engine.runner.dtype):
        raise Obstacle("the assistant has another dtype or device than the model", ONE_KIND)
    if scaling := scaling_of(body.rotary_emb):
        raise Obstacle(f"the assistant has {scaling} RoPE", "leave out the assistant")
    for module in filter(may_have_attachments, modules_of(assistant)):
        check_attachments(functools.partial(read.name, module), module, lambda _: False)
    # It sees the last keys of each kind of layer.
    kinds = model.config.get_text_config().layer_types
    seen: dict[str, Any] = {kind: layer.mixer for kind, layer in zip(kinds, target.layers, strict=True)}
    layers = tuple(_read_layer(read, layer, seen) for layer in body.layers)
    norm = _read_norm(read, body.norm)

    def rotary(positions: Tensor) -> list[Rope]:
        tables = (body.rotary_emb(norm.weight, positions[None], kind) for kind in _kinds_in(body))
        return [(cos[0], sin[0]) for cos, sin in tables]

    head, clusters = assistant.lm_head, None
    if (masked := assistant.masked_embedding) is not None:
        members = masked.token_ordering.view(masked.num_centroids, -1)
        head, clusters = masked.centroids, Clusters(members, masked.centroid_intermediate_top_k, read.weight(head))
    ending = (layers, norm, read.projection(head))
    decoder = Decoder(target.embed, target.vocabulary, rotary, None, *ending, closed_over=state_of(body.rotary_emb))
    into, out = read.projection(assistant.pre_projection), read.projection(assistant.post_projection)
    if out.weight.out_features != len(target.norm.weight):
        raise _mismatch()
    return Head(into, decoder, out, clusters)


def _read_layer(read: Reader, layer: Any, seen: dict[str, Any]) -> Layer:
    attention, mlp = layer.self_attn, layer.mlp
    owner = seen.get(attention.layer_type)
    if owner is None or owner.head_dim != attention.head_dim:
        raise _mismatch()
    parts = (read.projection(attention.q_proj), _read_norm(read, attention.q_norm), read.projection(attention.o_proj))
    mixer = Onlooker(
        *parts, owner.layer, attention.scaling, owner.window, _kinds_in(read.body).index(attention.layer_type)
    )
    gate, up, down = map(read.projection, (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
    return Layer(
        _read_norm(read, layer.input_layernorm),
        mixer,
        _read_norm(read, layer.post_attention_layernorm),
        _read_norm(read, layer.pre_feedforward_layernorm),
        Mlp(gate, up, down, read.activation(mlp)),
        _read_norm(read, layer.post_feedforward_layernorm),
        scale=read.small_tensor(layer, "layer_scalar", read.dtype),
    )


def _read_norm(read: Reader, module: Any) -> Norm:
    return Norm(read.weight(module), norm_terms(module)[1])


def _kinds_in(body: Any) -> list[str]:
    return sorted(set(body.config.layer_types))


def _mismatch() -> Obstacle:
    return Obstacle("the assistant was made for another model", "use this model's own")
