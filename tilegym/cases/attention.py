"""Attention in the shapes of Qwen2-7B and Gemma2-9B."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilegym.cases.case import Case, normal


def attention(
    kind: str, batch: int, heads: tuple[int, int], queries: int, keys: int, features: int, **options: Any
) -> Case:
    def make() -> tuple[Tensor, ...]:
        return normal(batch, heads[0], queries, features), *normal(2, batch, heads[1], keys, features)

    scores = sum(min(position + 1, options.get("window", keys)) for position in range(keys - queries, keys))
    elements = 2 * batch * features * (heads[0] * queries + heads[1] * keys)
    flops = 4 * batch * heads[0] * scores * features
    return Case("attention", f"{kind}-b{batch}-s{keys}", make, elements, flops, {"causal": True, **options})


def packed(lengths: Sequence[int], heads: tuple[int, int], features: int) -> Case:
    """Causal attention within each of the documents that fill a row."""
    tokens, documents = sum(lengths), [attention("", 1, heads, length, length, features) for length in lengths]

    def make() -> tuple[Any, ...]:
        offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
        q, keys_and_values = normal(tokens, heads[0], features), normal(2, tokens, heads[1], features)
        return q, *keys_and_values, offsets, offsets, max(lengths), max(lengths)

    elements, flops = sum(case.elements for case in documents), sum(case.flops for case in documents)
    return Case("attention_varlen", f"causal-n{len(lengths)}-t{tokens}", make, elements, flops, {"causal": True})


CASES = (
    attention("causal", 4, (28, 4), 4096, 4096, 128),
    attention("causal", 1, (28, 4), 16384, 16384, 128),
    attention("gemma2", 2, (16, 8), 8192, 8192, 256, window=4096, softcap=50.0),
    attention("decode", 1, (28, 4), 1, 8192, 128),
    attention("decode", 32, (28, 4), 1, 8192, 128),
    packed((3001, 97, 1530, 412, 2048, 35, 760, 309), (28, 4), 128),
    attention("causal", 4, (28, 4), 4096, 4096, 128).in_training(0, 1, 2, traffic=3, is_checked_by_row=True),
)
