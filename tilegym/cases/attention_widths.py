"""Attention on the heads of Phi-2 (80), Phi-3 (96), DeepSeek-V2-Lite (192 and 128) and Gemma 4's full layers (512)."""

from dataclasses import replace

from torch import Tensor

from tilegym.cases.attention import attention
from tilegym.cases.case import Case, normal


def causal(batch: int, heads: tuple[int, int], features: int, tokens: int = 4096) -> Case:
    return replace(attention(f"causal-d{features}", batch, heads, tokens, tokens, features), on_triton=False)


def expanded_latents(batch: int, heads: int, features: int, value_features: int) -> Case:
    """It has the FLOPs and the bytes of heads of the mean width."""

    def make() -> tuple[Tensor, ...]:
        return tuple(normal(batch, heads, 4096, width) for width in (features, features, value_features))

    mean = causal(batch, (heads, heads), (features + value_features) // 2)
    return replace(mean, label=f"causal-d{features}+{value_features}-b{batch}-s4096", make=make)


def _trained(case: Case) -> Case:
    return case.in_training(0, 1, 2, traffic=3, is_checked_by_row=True)


_LATENTS = expanded_latents(4, 16, 192, 128)
UNEQUAL = (_LATENTS, _trained(_LATENTS))
WIDE = _trained(causal(2, (16, 2), 512))

CASES = (causal(2, (32, 32), 80), causal(2, (32, 32), 96), *UNEQUAL, _trained(causal(2, (16, 4), 256, 8192)), WIDE)
