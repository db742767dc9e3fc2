"""The ops that both tile languages have."""

import torch

from tests.helpers import DEVICE, randn, tensor


def _moe(n):
    ids = torch.randint(6, (n, 2), device=DEVICE)
    return (randn(n, 96), randn(6, 64, 96, scale=0.1), randn(6, 96, 32, scale=0.1), randn(n, 2), ids), {}


def _attention(n):
    options = {"causal": True, "softcap": 9.0, "window": 50, "return_lse": True, "sinks": randn(4)}
    return (randn(2, 4, n, 96), randn(2, 2, n, 96), randn(2, 2, n, 96)), options


def _attention_varlen(n):
    offsets = tensor([0, n // 3, n // 3, n], torch.int32)
    options = {"causal": True, "return_lse": True, "sinks": randn(4)}
    return (randn(n, 4, 96), randn(n, 2, 96), randn(n, 2, 96), offsets, offsets.clone(), n, n), options


def _targets(n):
    """Every third is ignored."""
    return torch.randint(96, (2, n), device=DEVICE).masked_fill(torch.arange(n, device=DEVICE) % 3 == 1, -100)


def _linear_loss(n):
    return (randn(2, n, 64), randn(96, 64, scale=0.2), _targets(n), randn(96), -100, 48, "mean" if n else "none"), {}


def _norm_and_layers(n, *shapes):
    return randn(1, n, 96), randn(96), 1e-6, *(randn(*shape) for shape in shapes)


def _attention_step(n):
    heads = (randn(n, 4, 96), randn(n, 2, 96), randn(n, 2, 96), randn(n, 2, 40, 96), randn(n, 2, 40, 96))
    options = {"starts": tensor([2] * n, torch.int32), "q_norm_weight": randn(96), "k_norm_weight": randn(96)}
    return (*heads, tensor([33] * n, torch.int64), randn(n, 96), randn(n, 96)), options


TRAINABLE = {
    "softmax": lambda n: ((randn(2, n, 96),), {}),
    "rms_norm": lambda n: ((randn(2, n, 96), (96,), randn(96), 1e-6), {}),
    "add_rms_norm": lambda n: ((randn(2, n, 96), randn(2, n, 96), randn(96), 1e-6), {"offset": 1.0}),
    "rope": lambda n: ((randn(2, 4, n, 96), randn(2, 2, n, 96), randn(1, n, 96), randn(1, n, 96)), {}),
    "gated_activation": lambda n: ((randn(2, n, 96), randn(2, n, 96)), {"activation": "gelu"}),
    "silu_and_mul": lambda n: ((randn(2, n, 96),), {}),
    "matmul": lambda n: ((randn(n, 96), randn(96, 48)), {}),
    "linear": lambda n: ((randn(1, n, 96), randn(48, 96), randn(48)), {"residual": randn(1, n, 48)}),
    "gated_linear": lambda n: ((randn(1, n, 96), randn(48, 96), randn(48, 96)), {}),
    "attention": _attention,
    "attention_varlen": _attention_varlen,
    "cross_entropy": lambda n: ((randn(2, n, 96), _targets(n)), {"reduction": "none", "softcap": 3.0}),
    "fused_linear_cross_entropy": _linear_loss,
    "fused_moe": _moe,
}
FORWARD_ONLY = {
    "rms_norm_add": lambda n: ((randn(2, n, 96), randn(2, n, 96), randn(96), 1e-6), {"offset": 1.0}),
    "norm_linear": lambda n: (_norm_and_layers(n, (48, 96), (48,)), {"offset": 1.0}),
    "norm_gated_linear": lambda n: (_norm_and_layers(n, (48, 96), (48, 96)), {}),
    "norm_qkv": lambda n: (_norm_and_layers(n, (96, 96), (48, 96), (48, 96), (96,), (48,), (48,)), {}),
    "topk_router": lambda n: ((randn(n, 60), 4), {"normalize": True}),
}
WRITING = {"attention_step": _attention_step}
