"""The head and the loss of Qwen2-7B."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tilegym.cases.case import Case, normal


def linear_loss(tokens: int, hidden: int, classes: int) -> Case:
    def make() -> tuple[Tensor, ...]:
        return normal(tokens, hidden), normal(classes, hidden, std=hidden**-0.5), torch.randint(classes, (tokens,))

    elements, flops = (tokens + classes) * hidden, 2 * tokens * hidden * classes
    return Case("fused_linear_cross_entropy", f"{tokens}x{hidden}x{classes}", make, elements, flops)


class Averaged(Case):
    """The mean of the op's results, for a peer that gives nothing else."""

    def call(self, *inputs: Any, backend: str | None = None) -> Any:
        return super().call(*inputs, backend=backend).mean()


def log_probs(tokens: int, hidden: int, classes: int) -> Case:
    return replace(linear_loss(tokens, hidden, classes), op="fused_linear_log_probs")


def divergence(tokens: int, hidden: int, classes: int) -> Case:
    def make() -> tuple[Tensor, ...]:
        return *head.make()[:2], *head.make()[:2]

    head = linear_loss(tokens, hidden, classes)
    return Averaged("fused_linear_divergence", head.label, make, 2 * head.elements, 2 * head.flops)


def frozen_and_trained(case: Case, product: int) -> tuple[Case, Case]:
    """With a gradient for the hidden states alone, and for the head too. Each needs one `product` more, in FLOPs."""
    frozen = replace(case, label=f"{case.label}-frozen").in_training(0, traffic=1, measures_memory=True)
    trained = case.in_training(0, 1, traffic=2, measures_memory=True)
    return replace(frozen, flops=case.flops + product), replace(trained, flops=case.flops + 2 * product)


def cross_entropy(tokens: int, classes: int) -> Case:
    def make() -> tuple[Tensor, ...]:
        return normal(tokens, classes), torch.randint(classes, (tokens,))

    return Case("cross_entropy", f"{tokens}x{classes}", make, tokens * classes)


_HEAD = linear_loss(8192, 3584, 152064)

CASES = (
    cross_entropy(2048, 152064).in_training(0, traffic=3),
    _HEAD.in_training(0, 1, traffic=2, measures_memory=True),
    *frozen_and_trained(log_probs(8192, 3584, 152064), _HEAD.flops),
    *frozen_and_trained(divergence(8192, 3584, 152064), _HEAD.flops),
)
