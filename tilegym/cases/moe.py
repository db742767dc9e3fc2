"""The experts of Qwen3-30B-A3B, of gpt-oss-20b and, in float8, of Qwen3.5-35B-A3B, with random routing."""

from dataclasses import replace

import torch
from torch import Tensor

from tilegym._layout import SCALE_BLOCK
from tilegym.cases.case import DTYPE, Case, normal


def routing(tokens: int, count: int, top_k: int) -> tuple[Tensor, Tensor]:
    logits, ids = torch.randn(tokens, count).topk(top_k)
    return logits.softmax(-1).to(DTYPE), ids


def experts(tokens: int, hidden: int = 2048, count: int = 128, top_k: int = 8, inner: int = 768) -> Case:
    def make() -> tuple[Tensor, ...]:
        w1, w2 = normal(count, 2 * inner, hidden, std=hidden**-0.5), normal(count, hidden, inner, std=inner**-0.5)
        return normal(tokens, hidden), w1, w2, *routing(tokens, count, top_k)

    per_expert = 3 * hidden * inner
    used = round(count * (1 - (1 - top_k / count) ** tokens))  # on average
    return Case(
        "fused_moe", f"t{tokens}", make, used * per_expert + 2 * tokens * hidden, 2 * tokens * top_k * per_expert
    )


def gpt_oss(tokens: int, width: int = 2880, count: int = 32, top_k: int = 4) -> Case:
    def make() -> tuple[Tensor, ...]:
        w1, w2 = (normal(count, width, rows, std=width**-0.5).mT for rows in (2 * width, width))
        biases = (normal(count, 2 * width), normal(count, width))
        return normal(tokens, width), w1, w2, *routing(tokens, count, top_k), *biases

    plain = experts(tokens, width, count, top_k, width)
    options = {"interleaved": True, "limit": 7.0, "alpha": 1.702, "up_offset": 1.0}
    label, keywords = f"gpt-oss-t{tokens}", ("w1_bias", "w2_bias")
    return Case("fused_moe", label, make, plain.elements, plain.flops, options, keywords, on_triton=False)


def float8(tokens: int, hidden: int = 2048, count: int = 256, top_k: int = 8, inner: int = 512) -> Case:
    def make() -> tuple[Tensor, ...]:
        shapes = ((2 * inner, hidden), (hidden, inner))
        weights = (normal(count, *shape, std=64).to(torch.float8_e4m3fn) for shape in shapes)
        scales = ((torch.rand(count, n // SCALE_BLOCK, k // SCALE_BLOCK) + 0.5) * k**-0.5 / 64 for n, k in shapes)
        return normal(tokens, hidden), *weights, *routing(tokens, count, top_k), *scales

    plain = experts(tokens, hidden, count, top_k, inner)
    elements = plain.elements // 2 + tokens * hidden  # a weight is half an element
    keywords = ("w1_scale", "w2_scale")
    return Case("fused_moe", f"fp8-t{tokens}", make, elements, plain.flops, keywords=keywords, on_triton=False)


def frozen(case: Case) -> Case:
    """Both passes, where only the tokens and the routing weights get gradients, as under LoRA."""
    return replace(case.in_training(0, 3, traffic=2), label=f"{case.label}-frozen-train", flops=2 * case.flops)


WITH_OPTIONS = (
    *(gpt_oss(4096), gpt_oss(1), float8(8192), float8(16)),
    *(gpt_oss(4096).in_training(0, 1, 2, 3, 5, 6, traffic=3), frozen(gpt_oss(4096)), frozen(float8(8192))),
)
CASES = (experts(8192), experts(16), experts(8192).in_training(0, 1, 2, 3, traffic=3), *WITH_OPTIONS)
