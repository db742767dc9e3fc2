"""A stored layer's product, outside the engine."""

from typing import Any

import torch
from torch import Tensor

from tilegym import ops
from tilegym.transformers.quantizers.stored import Stored, StoredExperts
from tilegym.weights.projection import Weight
from tilegym.weights.quantized import Quantized
from tilegym.weights.w8a8 import W8A8


def packed_weight(stored: Stored, dtype: torch.dtype) -> Weight:
    return (W8A8 if stored.has_fp8_inputs else Quantized)(stored.weight, dtype)


def project(stored: Stored, x: Tensor) -> Tensor:
    if stored.compute_dtype is None:
        return packed_weight(stored, x.dtype).linear(x, None, _like(stored.bias, x), None)
    # Sums are in fp32 anyway, so a wider input would change nothing but the speed.
    inputs = x if stored.compute_dtype == torch.float32 else x.to(stored.compute_dtype)
    return project(stored._replace(compute_dtype=None), inputs).to(x.dtype)


def mix_experts(stored: StoredExperts, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    gate_up, down, options = stored
    biases: dict[str, Any] = {"w1_bias": _like(gate_up.bias, x), "w2_bias": _like(down.bias, x)}
    return ops.quantized_moe(x, gate_up.weight, down.weight, weights, ids, **dict(options), **biases).to(x.dtype)


def _like(bias: Tensor | None, x: Tensor) -> Tensor | None:
    return bias if bias is None or bias.dtype == x.dtype else bias.to(x.dtype)
