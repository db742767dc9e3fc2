"""Calls that `tilecpp` must serve, which reach every branch of its sources. Each gives an op, arguments and options."""

import torch

from tests.helpers import DEVICE, off_by_one, randn
from tilegym import ops


def _rope(width, **options):
    q, k = (randn(2, 37, heads, 128).transpose(1, 2) for heads in (8, 2))
    return ops.rope, (q, k, randn(1, 37, width), randn(1, 37, width)), options


def _attention(queries, keys, dims, batch=2, **options):
    return ops.attention, (randn(batch, 4, queries, dims[0]), *(randn(batch, 2, keys, dim) for dim in dims)), options


def _experts(tokens):
    ids = torch.rand(tokens, 6).topk(2).indices.to(DEVICE)
    weights = (randn(6, 272, 72, scale=0.1), randn(6, 72, 136, scale=0.1))
    return ops.fused_moe, (randn(tokens, 72), *weights, randn(tokens, 2), ids), {}


USUAL = {
    "softmax": lambda: (ops.softmax, (randn(5, 4096),), {}),
    "rms_norm": lambda: (ops.rms_norm, (randn(5, 3584), (3584,), randn(3584), 1e-6), {}),
    "rope": lambda: _rope(128),
    "matmul": lambda: (ops.matmul, (randn(1300, 136), randn(1304, 136).T), {}),
    "attention": lambda: _attention(200, 300, (128, 128), causal=True, return_lse=True),
    "fused_moe": lambda: _experts(300),
}
CALLS = USUAL | {
    "streamed softmax": lambda: (ops.softmax, (randn(3, 5001, dtype=torch.float16),), {}),
    "long rms_norm": lambda: (ops.rms_norm, (randn(2, 20000), (20000,), None, 1e-6, randn(20000)), {}),
    "partial rope": lambda: _rope(40, rotary_dim=40, interleaved=True),
    "unaligned matmul": lambda: (ops.matmul, (off_by_one(randn(33, 70)).T, randn(33, 5)), {}),
    "fp32 matmul": lambda: (ops.matmul, (randn(70, 36, dtype=torch.float32), randn(36, 8, dtype=torch.float32)), {}),
    "padded attention": lambda: _attention(30, 77, (72, 40)),
    "capped attention in a window": lambda: _attention(300, 300, (256, 256), causal=True, window=150, softcap=5.0),
    "attention in a window on both sides": lambda: _attention(
        200, 500, (64, 64), window=170, q_offset=90, softcap=5.0, return_lse=True
    ),
    "split decode": lambda: _attention(3, 700, (72, 40), causal=True, return_lse=True),
    "split decode in a window": lambda: _attention(16, 1000, (128, 128), causal=True, window=500),
    "decode of a large batch": lambda: _attention(1, 300, (128, 128), batch=70, return_lse=True),
    "few tokens' fused_moe": lambda: _experts(3),
}
