"""Sampling over Qwen2's vocabulary."""

from typing import Any

import torch
from torch import Tensor

from tilegym.cases.case import Case, normal

VOCABULARY = 152064


def top_k_top_p(rows: int, top_k: int, top_p: float) -> Case:
    def make() -> tuple[Tensor, ...]:
        return (normal(rows, VOCABULARY).float(),)

    label = f"b{rows}-k{top_k}-p{top_p}"
    options = {"top_k": top_k, "top_p": top_p}
    return Case("top_k_top_p", label, make, 4 * rows * VOCABULARY, options=options, on_triton=False)  # both are fp32


def repetition_penalty(rows: int, length: int) -> Case:
    def make() -> tuple[Tensor, ...]:
        return normal(rows, VOCABULARY), torch.randint(VOCABULARY, (rows, length))

    label, elements = f"b{rows}-t{length}", rows * (3 * VOCABULARY + 4 * length)
    return Case("repetition_penalty", label, make, elements, options={"penalty": 1.05}, on_triton=False)


def choose_tokens(rows: int, label: str, **options: Any) -> Case:
    """With no options it is greedy."""

    def make() -> tuple[Tensor, ...]:
        scores = normal(rows, VOCABULARY, std=3)
        return (scores, torch.empty(scores.shape).exponential_()) if options else (scores,)

    elements = rows * VOCABULARY * (3 if options else 1)
    return Case("choose_tokens", f"b{rows}-{label}", make, elements, options=options, on_triton=False)


CASES = (
    top_k_top_p(1, 50, 0.8),
    top_k_top_p(64, 50, 0.8),
    repetition_penalty(1, 1024),
    choose_tokens(1, "greedy"),
    choose_tokens(1, "k20-p0.8", temperature=0.7, top_k=20, top_p=0.8),
    choose_tokens(64, "t0.7", temperature=0.7),
)
