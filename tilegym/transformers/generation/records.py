"""A model as the decoding step sees it. The records hold the model's own weights."""

from typing import Any, NamedTuple

from torch import Tensor, nn


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    offset: float


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class Attention(NamedTuple):
    q: Linear
    k: Linear | None  # None if it attends to the keys and values of the layer that has its `cache`
    v: Linear | None  # alone None if it is k
    out: Linear
    cache: int
    head_dim: int
    scale: float
    window: int | None
    rope_kind: tuple[str, ...]  # what tells the rotary module which table to make
    head_norms: tuple[Norm, Norm] | None = None  # of q and of k
    projection_norms: tuple[Norm, Norm] | None = None  # the same, across the heads
    value_eps: float | None = None  # of a norm of each head of v, with no weight
    clip: float | None = None
    softcap: float | None = None
    sinks: Tensor | None = None


class Mlp(NamedTuple):
    gate: Linear
    up: Linear
    down: Linear
    activation: str


class Experts(NamedTuple):
    router: Linear
    top_k: int
    normalize: bool
    gate_up: Tensor
    down: Tensor
    options: tuple[tuple[str, Any], ...]  # of `fused_moe`
    shared: tuple[Mlp, Linear] | None = None  # an expert that every token takes, and its gate


class SideExperts(NamedTuple):
    """Experts beside a dense MLP. Each of the two ends in a norm of its own."""

    before_router: Norm
    logit_scale: float
    expert_scales: Tensor
    before: Norm
    experts: Experts
    after: Norm
    after_mlp: Norm


class LayerInput(NamedTuple):
    """A third branch, which lets in an embedding of the token that is this layer's own."""

    gate: Linear
    activation: str
    out: Linear
    norm: Norm


class Layer(NamedTuple):
    before_attention: Norm | None
    attention: Attention
    after_attention: Norm | None
    before_mlp: Norm | None
    mlp: Mlp | Experts
    after_mlp: Norm | None
    side_experts: SideExperts | None = None
    own_input: LayerInput | None = None
    scale: Tensor | None = None  # of its result


class Decoder(NamedTuple):
    embedding: nn.Module
    rotary: nn.Module
    layers: tuple[Layer, ...]
    norm: Norm
    head: Linear
    softcap: float | None
    module_state: tuple[object, ...]  # the tensors and numbers that the modules here read
    layer_embedder: Any = None  # the module that makes each layer's own input
    embedded_as: tuple[tuple[int, int], ...] = ()  # tokens that take another's embedding
    longest_prompt: int | None = None  # past it, the model's `generate` drops the cache that it is given

    @property
    def caches(self) -> int:
        return sum(layer.attention.k is not None for layer in self.layers)


class LayerCache(NamedTuple):
    keys: Tensor
    values: Tensor
    window: int | None  # that of transformers' cache, which can be narrower than the mask's
