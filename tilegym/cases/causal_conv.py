"""The convolution before Qwen3.5's linear attention."""

import torch
from torch import Tensor

from tilegym.cases.case import Case, normal
from tilegym.cases.delta_rule import CHANNELS, DOCUMENTS, KEY_HEADS, SMALL_HEADS, TAPS, WIDTH, numbered_documents


def conv(batch: int, tokens: int) -> Case:
    def make() -> tuple[Tensor, ...]:
        state = [normal(batch, CHANNELS, TAPS)] if tokens == 1 else []
        return normal(batch, tokens, CHANNELS).mT, *state, normal(CHANNELS, TAPS)

    op, states = ("causal_conv1d_update", 2 * batch) if tokens == 1 else ("causal_conv1d", 0)
    elements = CHANNELS * (2 * batch * tokens + (1 + states) * TAPS)
    return Case(op, f"b{batch}-t{tokens}", make, elements, options={"activation": "silu"}, on_triton=False)


def training(batch: int, tokens: int, is_packed: bool = False) -> Case:
    """On the channels of Qwen3.5-2B."""
    channels = (2 * KEY_HEADS + SMALL_HEADS) * WIDTH

    def make() -> tuple[Tensor, ...]:
        return (
            normal(batch, tokens, channels).mT,
            normal(channels, TAPS),
            *([numbered_documents()] if is_packed else []),
        )

    return Case(
        "causal_conv1d",
        f"{'packed' if is_packed else f'b{batch}'}-t{tokens}-c{channels}",
        make,
        channels * (2 * batch * tokens + TAPS),
        options={"activation": "silu"},
        keywords=("seq_idx",) * is_packed,
        on_triton=False,
    ).in_training(0, 1, traffic=2.5)


def step(batch: int) -> Case:
    def make() -> tuple[Tensor, ...]:
        slots = torch.arange(2 * batch).chunk(2)  # apart, so that every call gives the same result
        return normal(batch, CHANNELS), normal(2 * batch, CHANNELS, TAPS), *slots, normal(CHANNELS, TAPS)

    elements = CHANNELS * (2 * batch * (1 + TAPS) + TAPS)
    return Case("causal_conv1d_step", f"b{batch}", make, elements, options={"activation": "silu"}, on_triton=False)


CASES = (conv(4, 4096), training(2, 2048), training(1, sum(DOCUMENTS), is_packed=True), conv(64, 1), step(1), step(64))
