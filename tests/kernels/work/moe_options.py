import torch

from tests.kernels.work.helpers import empty, serve, trained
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
    return empty(*shape, dtype=torch.float8_e4m3fn).detach(), scales.detach()


def float8_experts(tokens, experts=16, hidden=2048, inner=768):
    (w1, w1_scale), (w2, w2_scale) = blocks(experts, 2 * inner, hidden), blocks(experts, hidden, inner)
    serve(ops.fused_moe, empty(tokens, hidden), w1, w2, *routing(tokens, 8), w1_scale=w1_scale, w2_scale=w2_scale)


WORK = {
    "gpt-oss step": lambda: gpt_oss(1),
    "gpt-oss prompt": lambda: gpt_oss(512),
    "train gpt-oss": trained(lambda: gpt_oss(512)),
    "train gpt-oss few": trained(lambda: gpt_oss(4, width=256)),
    "train fp8 experts": trained(lambda: [float8_experts(tokens) for tokens in (128, 512)]),
    "fp8 experts": lambda: float8_experts(512),
    "fp8 experts step": lambda: float8_experts(1),
}
CORE = ("gpt-oss step", "train gpt-oss few")
LENGTHS = {"train gpt-oss": trained(lambda tokens: gpt_oss(tokens, width=256))}
