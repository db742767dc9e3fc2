"""The experts of Qwen3-30B-A3B, with random routing."""

import torch
from torch import Tensor

from tilegym.cases.case import DTYPE, Case, normal


def experts(tokens: int, hidden: int = 2048, count: int = 128, top_k: int = 8, inner: int = 768) -> Case:
    def make() -> tuple[Tensor, ...]:
        w1, w2 = normal(count, 2 * inner, hidden, std=hidden**-0.5), normal(count, hidden, inner, std=inner**-0.5)
        logits, ids = torch.randn(tokens, count).topk(top_k)
        return normal(tokens, hidden), w1, w2, logits.softmax(-1).to(DTYPE), ids

    per_expert = 3 * hidden * inner
    used = round(count * (1 - (1 - top_k / count) ** tokens))  # on average
    return Case(
        "fused_moe", f"t{tokens}", make, used * per_expert + 2 * tokens * hidden, 2 * tokens * top_k * per_expert
    )


CASES = (experts(8192), experts(16), experts(8192).in_training(0, 1, 2, 3, traffic=3))
