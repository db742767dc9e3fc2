"""Experts with options, routers, and the building blocks of MoE layers."""

import torch

from tests.helpers import under_test
from tests.kernels.work.helpers import empty, serve
from tilegym import ops


def routing(tokens, top_k):
    return empty(tokens, top_k), empty(tokens, top_k, dtype=torch.int64)


def gpt_oss(tokens, experts=8, width=2880):
    weights = (empty(experts, width, 2 * width).mT, empty(experts, width, width).mT)
    biases = {"w1_bias": empty(experts, 2 * width), "w2_bias": empty(experts, width)}
    gate = {"interleaved": True, "limit": 7.0, "alpha": 1.702, "up_offset": 1.0}
    serve(ops.fused_moe, empty(tokens, width), *weights, *routing(tokens, 4), **biases, **gate)


def blocks(*shape):
    """Weights in float8, and their scales."""
    scales = empty(*shape[:-2], shape[-2] // 128, shape[-1] // 128, dtype=torch.float32)
    return empty(*shape, dtype=torch.float8_e4m3fn), scales


def float8_experts(tokens, experts=16, hidden=2048, inner=768):
    (w1, w1_scale), (w2, w2_scale) = blocks(experts, 2 * inner, hidden), blocks(experts, hidden, inner)
    serve(ops.fused_moe, empty(tokens, hidden), w1, w2, *routing(tokens, 8), w1_scale=w1_scale, w2_scale=w2_scale)


def routers(tokens):
    serve(ops.topk_router, empty(tokens, 512), 10, normalize=True)
    groups = {"groups": 8, "top_groups": 4, "group_top_k": 2}
    serve(ops.topk_router, empty(tokens, 256), 8, scoring="sigmoid", bias=empty(256), normalize=True, **groups)


def lists(tokens, block_size):
    return ops.moe_align_block_size(empty(tokens, 6, dtype=torch.int64), block_size, 64, backend=under_test())[:3]


def sorted_product(tokens, block_size):
    arguments = (empty(tokens, 2048), empty(64, 256, 2048), *lists(tokens, block_size), block_size)
    serve(ops.sorted_expert_matmul, *arguments, top_k=6, topk_weights=empty(6 * tokens))


def sorted_float8(tokens, block_size):
    (weights, scales), x = blocks(64, 256, 2048), empty(tokens, 2048, dtype=torch.float8_e4m3fn)
    options = {"top_k": 6, "x_scale": empty(tokens, 16, dtype=torch.float32), "weight_scale": scales}
    serve(ops.sorted_expert_matmul, x, weights, *lists(tokens, block_size), block_size, **options)


def activation_backward(tokens):
    rows, tables = 6 * tokens, (empty(size, dtype=torch.int32) for size in (9, 6 * tokens, 6 * tokens))
    layer = (empty(rows, 2816), empty(8, 1408, 2048), empty(rows))
    serve(ops.expert_activation_backward, empty(tokens, 2048), *layer, *tables)


def _parts():
    routers(256)
    sorted_product(16, 16)
    activation_backward(16)


WORK = {
    "moe parts": _parts,
    "gpt-oss step": lambda: gpt_oss(1),
    "gpt-oss prompt": lambda: gpt_oss(512),
    "fp8 experts": lambda: float8_experts(512),
    "fp8 experts step": lambda: float8_experts(1),
    "sorted experts": lambda: [sorted_product(256, size) for size in (32, 64, 128)],
    "fp8 sorted experts": lambda: [sorted_float8(256, size) for size in (16, 64, 128)],
}
CORE = ("moe parts", "gpt-oss step")
LENGTHS = {"routers": routers, "sorted experts": lambda n: sorted_product(n, 64)}
