"""`moe_step` for a backend that has no kernel of its own for it: the ops that it stands for, one after the other."""

from typing import Any

import torch
from torch import Tensor

from tilegym.backend.implementation import REFERENCE
from tilegym.backend.op import registry
from tilegym.kernels.registration import KernelBackend


def register(backend: KernelBackend, most_experts: int) -> None:
    """Beyond `most_experts`, only the choice among them is left to the reference."""

    def call(op: str, *args: Any, on: str = backend.name, **options: Any) -> Any:
        function = registry[op].function
        assert function is not None
        return function(*args, **options, backend=on)

    @backend.implements("moe_step")
    def moe_step(
        x: Tensor,
        norm_weight: Tensor,
        eps: float,
        router_weight: Tensor,
        w1: Tensor,
        w2: Tensor,
        top_k: int,
        *,
        offset: float,
        normalize: bool,
        activation: str,
        shared_gate_weight: Tensor | None,
        shared_up_weight: Tensor | None,
        shared_down_weight: Tensor | None,
        shared_router_weight: Tensor | None,
    ) -> Tensor:
        rows = call("rms_norm", x, None, norm_weight, eps, offset=offset)
        chooser = backend.name if router_weight.shape[0] <= most_experts else REFERENCE
        routing = call("topk_router", call("linear", rows, router_weight), top_k, normalize=normalize, on=chooser)
        mixed = call("fused_moe", rows, w1, w2, *routing, activation=activation)
        if shared_down_weight is None:
            return x + mixed
        inner = call("gated_linear", rows, shared_gate_weight, shared_up_weight, activation=activation)
        if shared_router_weight is None:
            return call("linear", inner, shared_down_weight, residual=x) + mixed
        shared, logits = call("linear", inner, shared_down_weight), call("linear", rows, shared_router_weight)
        return x + torch.addcmul(mixed, shared, logits.sigmoid())
