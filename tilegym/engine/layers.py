"""A model as the engine sees it: records that point at the model's own weights."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from tilegym import ops
from tilegym.engine.altup import AltUp, Streams
from tilegym.engine.feed_forward import Experts, Mlp, PlainMlp, SideExperts
from tilegym.engine.mixers import Mixer, Rope
from tilegym.weights.norm import Norm
from tilegym.weights.projection import Projection


class LayerNorm(NamedTuple):
    """No product takes it in, as they do an RMSNorm, so it is a launch of its own."""

    weight: Tensor
    bias: Tensor | None
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, 1, None, self.weight, self.bias, self.eps)


class LayerInput(NamedTuple):
    """A third branch, which lets in an embedding of the token that is this layer's own."""

    gate: Projection
    activation: str
    out: Projection
    norm: Norm


class Layer(NamedTuple):
    before_mixer: Norm | LayerNorm | None
    mixer: Mixer
    after_mixer: Norm | None
    before_mlp: Norm | LayerNorm | None
    mlp: Mlp | PlainMlp | Experts
    after_mlp: Norm | None
    altup: AltUp | None = None
    side_experts: SideExperts | None = None
    own_input: LayerInput | None = None
    scale: Tensor | None = None  # of its result
    branch_scale: float = 1.0  # of each branch, as it joins the residual stream
    is_parallel: bool = False  # the MLP reads what the mixer does


class Decoder(NamedTuple):
    embed: Callable[[Tensor], Tensor]  # tokens `[T]` to `[T,hidden]`
    vocabulary: int  # the tokens that it can embed
    rotary: Callable[[Tensor], list[Rope]]  # from positions `[T]`
    rope_scaling: str | None  # "dynamic" or "longrope": the largest position sets the frequencies
    layers: tuple[Layer, ...]
    norm: Norm | LayerNorm
    head: Projection
    softcap: float | None = None
    streams: Streams | None = None  # if it has several residual streams
    layer_inputs: Callable[[Tensor, Tensor], Tensor] | None = None  # tokens and their embeddings to `[T,layers,width]`
    closed_over: tuple[object, ...] = ()  # the tensors and numbers that those functions read
    has_derived_tensors: bool = False  # some were computed from the weights, so no graph may run before the reading
    has_open_prefix: bool = False  # a prompt's tokens may see ahead, so the engine can only go on from a cache
    input_scale: float = 1.0  # of the embeddings, also of those that a caller gives
    logit_scale: float = 1.0
