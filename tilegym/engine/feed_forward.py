"""The half of a layer that treats each token alone: an MLP, or experts."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilegym import ops
from tilegym.weights.dense import Dense
from tilegym.weights.norm import Norm, normalize
from tilegym.weights.projection import Projection, project_gated
from tilegym.weights.quantized import Quantized

Options = tuple[tuple[str, Any], ...]


class Mlp(NamedTuple):
    gate: Projection
    up: Projection
    down: Projection
    activation: str

    def inner(self, x: Tensor, norm: Norm | None) -> Tensor:
        """All but `down`, which the caller can fuse with what follows."""
        return project_gated(x, norm, self.gate, self.up, self.activation)


class PlainMlp(NamedTuple):
    """One with a GELU and no gate."""

    up: Projection
    down: Projection
    approximation: str  # as `ops.gelu` has it

    def inner(self, x: Tensor, norm: Norm | None) -> Tensor:
        return ops.gelu(self.up(x, norm), self.approximation)


class Router(NamedTuple):
    logits: Projection
    top_k: int
    options: Options  # of `topk_router`
    is_fp32: bool = False  # its logits, whatever the weight's dtype

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return ops.topk_router(logits, self.top_k, **dict(self.options))

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if not self.is_fp32:
            return self.choose(self.logits(x))
        weight, wide = self.logits.weight.dequantize(), torch.promote_types(x.dtype, torch.float32)
        if x.is_cuda and x.dtype == weight.dtype != wide:  # the same sums, with no casts
            return self.choose(torch.mm(x, weight.T, out_dtype=wide))
        return self.choose(ops.linear(x.to(wide), weight.to(wide)))


class Experts(NamedTuple):
    router: Router
    gate_up: Projection
    down: Projection
    options: Options  # of `fused_moe`
    shared: Mlp | None = None  # an expert that every token takes
    shared_gate: Projection | None = None

    def __call__(self, stream: Tensor, norm: Norm | None) -> Tensor:
        """The residual stream after them."""
        if len(stream) == 1 and stream.element_size() == 2 and norm is not None and (terms := self._as_one_op()):
            return ops.moe_step(stream, norm.weight, norm.eps, offset=norm.offset, **terms)
        x = normalize(stream, norm)
        mixed = self.mix(x, *self.router(x))
        if self.shared is None:
            return stream + mixed
        inner = self.shared.inner(x, None)
        if self.shared_gate is None:
            return self.shared.down(inner, residual=stream) + mixed
        return stream + torch.addcmul(mixed, self.shared.down(inner), self.shared_gate(x).sigmoid())

    def branch(self, x: Tensor) -> Tensor:
        """The same of normalised rows, for a layer that adds it to the stream in its own way."""
        mixed = self.mix(x, *self.router(x))
        if self.shared is None:
            return mixed
        shared = self.shared.down(self.shared.inner(x, None))
        return mixed + (shared if self.shared_gate is None else shared * self.shared_gate(x).sigmoid())

    def _as_one_op(self) -> dict[str, Any] | None:
        """The arguments of `moe_step`, if it has all that these need."""
        layers = {"router_weight": self.router.logits, "w1": self.gate_up, "w2": self.down}
        options = dict(self.router.options + self.options)
        if self.shared is not None:
            layers |= {f"shared_{name}_weight": getattr(self.shared, name) for name in ("gate", "up", "down")}
            layers |= {} if self.shared_gate is None else {"shared_router_weight": self.shared_gate}
            if self.shared.activation != options.get("activation", "silu"):
                return None
        is_bare = all(isinstance(x.weight, Dense) and x.bias is None and not x.adapters for x in layers.values())
        if not is_bare or self.router.is_fp32 or not options.keys() <= {"normalize", "activation"}:
            return None
        weights = {name: layer.weight.dequantize() for name, layer in layers.items()}
        return {**weights, **options, "top_k": self.router.top_k}

    def mix(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        w1, w2 = self.gate_up.weight, self.down.weight
        options: dict[str, Any] = dict(self.options, w1_bias=self.gate_up.bias, w2_bias=self.down.bias)
        if isinstance(w1, Quantized) and isinstance(w2, Quantized):
            return ops.quantized_moe(x, w1.values, w2.values, weights, ids, **options)
        return ops.fused_moe(x, w1.dequantize(), w2.dequantize(), weights, ids, **options)


class SideExperts(NamedTuple):
    """Experts beside a dense MLP. Each of the two ends in a norm of its own."""

    before_router: Norm
    logit_scale: float
    expert_scales: Tensor
    before: Norm
    experts: Experts
    after: Norm
    after_mlp: Norm

    def __call__(self, x: Tensor) -> Tensor:
        router = self.experts.router
        weights, ids = router.choose(router.logits(x, self.before_router) * self.logit_scale)
        scales = self.expert_scales[ids.clamp(0, len(self.expert_scales) - 1)]  # while compiling ahead, ids are junk
        return self.after(self.experts.mix(self.before(x), weights * scales, ids))
