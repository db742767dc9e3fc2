"""The experts of gpt-oss-20b and, in float8, of Qwen3.5-35B-A3B; routers; and DeepSeek-V2-Lite's building blocks."""

from typing import Any

import torch
from torch import Tensor

from tilegym import ops
from tilegym._layout import SCALE_BLOCK, aligned_sizes
from tilegym.cases.case import DTYPE, Case, normal
from tilegym.cases.moe import experts


def _routing(tokens: int, count: int, top_k: int) -> tuple[Tensor, Tensor]:
    logits, ids = torch.randn(tokens, count).topk(top_k)
    return logits.softmax(-1).to(DTYPE), ids


def gpt_oss(tokens: int, width: int = 2880, count: int = 32, top_k: int = 4) -> Case:
    def make() -> tuple[Tensor, ...]:
        w1, w2 = (normal(count, width, rows, std=width**-0.5).mT for rows in (2 * width, width))
        biases = (normal(count, 2 * width), normal(count, width))
        return normal(tokens, width), w1, w2, *_routing(tokens, count, top_k), *biases

    plain = experts(tokens, width, count, top_k, width)
    options = {"interleaved": True, "limit": 7.0, "alpha": 1.702, "up_offset": 1.0}
    label, keywords = f"gpt-oss-t{tokens}", ("w1_bias", "w2_bias")
    return Case("fused_moe", label, make, plain.elements, plain.flops, options, keywords, on_triton=False)


def float8(tokens: int, hidden: int = 2048, count: int = 256, top_k: int = 8, inner: int = 512) -> Case:
    def make() -> tuple[Tensor, ...]:
        shapes = ((2 * inner, hidden), (hidden, inner))
        weights = (normal(count, *shape, std=64).to(torch.float8_e4m3fn) for shape in shapes)
        scales = ((torch.rand(count, n // SCALE_BLOCK, k // SCALE_BLOCK) + 0.5) * k**-0.5 / 64 for n, k in shapes)
        return normal(tokens, hidden), *weights, *_routing(tokens, count, top_k), *scales

    plain = experts(tokens, hidden, count, top_k, inner)
    elements = plain.elements // 2 + tokens * hidden  # a weight is half an element
    keywords = ("w1_scale", "w2_scale")
    return Case("fused_moe", f"fp8-t{tokens}", make, elements, plain.flops, keywords=keywords, on_triton=False)


def router(tokens: int, count: int = 256, top_k: int = 8) -> Case:
    def make() -> tuple[Any, ...]:
        return normal(tokens, count), top_k

    return Case("topk_router", f"t{tokens}", make, tokens * (count + 5 * top_k), 0, {"normalize": True})


def deepseek_v3_router(tokens: int, count: int = 256, top_k: int = 8) -> Case:
    def make() -> tuple[Any, ...]:
        # Few distinct tokens: among thousands, some would have two biased scores that only float64 tells apart.
        return normal(16, count).repeat(tokens // 16, 1), top_k, normal(count, std=0.1)

    options = {"scoring": "sigmoid", "normalize": True, "scale": 2.5, "groups": 8, "top_groups": 4, "group_top_k": 2}
    elements = tokens * (count + 5 * top_k) + count
    return Case("topk_router", f"groups-t{tokens}", make, elements, 0, options, ("bias",), on_triton=False)


def align(tokens: int, count: int = 64, top_k: int = 6, block_size: int = 128) -> Case:
    def make() -> tuple[Any, ...]:
        return _routing(tokens, count, top_k)[1], block_size, count

    elements = 4 * tokens * top_k + 2 * sum(aligned_sizes(tokens * top_k, block_size, count))
    return Case("moe_align_block_size", f"t{tokens}", make, elements, on_triton=False)


def sorted_product(tokens: int, hidden: int = 2048, count: int = 64, top_k: int = 6, width: int = 2816) -> Case:
    block_size, rows = 128, tokens * top_k

    def make() -> tuple[Any, ...]:
        lists = ops.moe_align_block_size(_routing(tokens, count, top_k)[1], block_size, count, backend="pytorch")
        return normal(tokens, hidden), normal(count, width, hidden, std=hidden**-0.5), *lists[:3], block_size

    elements = (tokens + count * width) * hidden + rows * width + 2 * sum(aligned_sizes(rows, block_size, count)[:3])
    flops = 2 * rows * hidden * width
    return Case("sorted_expert_matmul", f"t{tokens}", make, elements, flops, {"top_k": top_k}, on_triton=False)


def activation_backward(tokens: int, hidden: int = 2048, count: int = 64, top_k: int = 6, inner: int = 1408) -> Case:
    rows = tokens * top_k

    def make() -> tuple[Tensor, ...]:
        weights, ids = _routing(tokens, count, top_k)
        ids, order = ids.flatten().sort(stable=True)
        tables = (torch.searchsorted(ids, torch.arange(count + 1)), order // top_k, order)
        layer = (normal(rows, 2 * inner), normal(count, inner, hidden, std=hidden**-0.5), weights.flatten())
        return normal(tokens, hidden), *layer, *(table.int() for table in tables)

    elements = (tokens + count * inner) * hidden + rows * (5 * inner + 7)
    flops = 2 * rows * hidden * inner
    return Case("expert_activation_backward", f"t{tokens}", make, elements, flops, results=3, on_triton=False)


EXPERTS = (gpt_oss(4096), gpt_oss(1), float8(8192), float8(16))
CASES = (*EXPERTS, router(8192), deepseek_v3_router(8192), align(8192), sorted_product(8192), activation_backward(8192))
