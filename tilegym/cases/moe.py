"""The experts of Qwen3-30B-A3B, with random routing."""

import torch
from torch import Tensor

from tilegym.cases.case import DTYPE, Case, normal

EXPERTS, TOP_K, HIDDEN, INNER = 128, 8, 2048, 768


def _moe(tokens: int) -> Case:
    def make() -> tuple[Tensor, ...]:
        w1, w2 = normal(EXPERTS, 2 * INNER, HIDDEN, std=HIDDEN**-0.5), normal(EXPERTS, HIDDEN, INNER, std=INNER**-0.5)
        logits, ids = torch.randn(tokens, EXPERTS).topk(TOP_K)
        return normal(tokens, HIDDEN), w1, w2, logits.softmax(-1).to(DTYPE), ids

    per_expert = 3 * HIDDEN * INNER
    experts_used = round(EXPERTS * (1 - (1 - TOP_K / EXPERTS) ** tokens))  # on average
    elements = experts_used * per_expert + 2 * tokens * HIDDEN
    return Case("fused_moe", f"t{tokens}", make, elements, 2 * tokens * TOP_K * per_expert)


CASES = (_moe(8192), _moe(16), _moe(8192).in_training(0, 1, 2, 3, traffic=3))
