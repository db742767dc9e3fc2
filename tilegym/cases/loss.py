"""The head and the loss of Qwen2-7B."""

import torch
from torch import Tensor

from tilegym.cases.case import Case, normal


def linear_loss(tokens: int, hidden: int, classes: int) -> Case:
    def make() -> tuple[Tensor, ...]:
        return normal(tokens, hidden), normal(classes, hidden, std=hidden**-0.5), torch.randint(classes, (tokens,))

    elements, flops = (tokens + classes) * hidden, 2 * tokens * hidden * classes
    return Case("fused_linear_cross_entropy", f"{tokens}x{hidden}x{classes}", make, elements, flops)


def cross_entropy(tokens: int, classes: int) -> Case:
    def make() -> tuple[Tensor, ...]:
        return normal(tokens, classes), torch.randint(classes, (tokens,))

    return Case("cross_entropy", f"{tokens}x{classes}", make, tokens * classes)


CASES = (
    cross_entropy(2048, 152064).in_training(0, traffic=3),
    linear_loss(8192, 3584, 152064).in_training(0, 1, traffic=2, measures_memory=True),
)
