"""Attention in the shapes of Qwen2-7B and Gemma2-9B."""

from typing import Any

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


CASES = (
    attention("causal", 4, (28, 4), 4096, 4096, 128),
    attention("causal", 1, (28, 4), 16384, 16384, 128),
    attention("gemma2", 2, (16, 8), 8192, 8192, 256, window=4096, softcap=50.0),
    attention("decode", 1, (28, 4), 1, 8192, 128),
    attention("decode", 32, (28, 4), 1, 8192, 128),
    attention("causal", 4, (28, 4), 4096, 4096, 128).in_training(0, 1, 2, traffic=3, is_checked_by_row=True),
)
