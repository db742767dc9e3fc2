"""The linear attention of Qwen3.5."""

from typing import Any

import torch
from torch import Tensor

from tilegym.cases.case import DTYPE, Case, normal

KEY_HEADS, HEADS, WIDTH, TAPS = 16, 32, 128, 4  # of Qwen3.5
CHANNELS = (2 * KEY_HEADS + HEADS) * WIDTH
CHUNK = 64  # at which the FLOPs are counted
SMALL_HEADS = 16  # of Qwen3.5-2B's values
DOCUMENTS = (1500, 37, 811, 260, 1231, 257)  # their lengths in a packed row


def numbered_documents() -> Tensor:
    numbers = [number for number, length in enumerate(DOCUMENTS) for _ in range(length)]
    return torch.tensor([numbers], dtype=torch.int32)


def delta_rule(batch: int, tokens: int) -> Case:
    def make() -> tuple[Tensor, ...]:
        q, k, v = (normal(batch, tokens, heads, WIDTH) for heads in (KEY_HEADS, KEY_HEADS, HEADS))
        g, beta = torch.rand(2, batch, tokens, HEADS)
        return q, k, v, -0.1 * g, beta.to(DTYPE), torch.randn(batch, HEADS, WIDTH, WIDTH)

    return Case(
        "recurrent_gated_delta_rule" if tokens == 1 else "chunk_gated_delta_rule",
        f"b{batch}-t{tokens}",
        make,
        batch * (tokens * (CHANNELS + HEADS * (WIDTH + 3)) + 4 * HEADS * WIDTH**2),  # g and the states are fp32
        0 if tokens == 1 else batch * tokens * HEADS * WIDTH * (6 * WIDTH + 8 * CHUNK),
        options={"output_final_state": True, "use_qk_l2norm_in_kernel": True},
        keywords=("initial_state",),
        results=2,
        on_triton=False,
    )


def training(batch: int, tokens: int, heads: int, is_packed: bool = False) -> Case:
    """With no initial state, as a model trains."""

    def make() -> tuple[Tensor, ...]:
        q, k, v = (normal(batch, tokens, each, WIDTH) for each in (KEY_HEADS, KEY_HEADS, heads))
        g, beta = torch.rand(2, batch, tokens, heads)
        return q, k, v, -0.1 * g, beta.to(DTYPE), *([numbered_documents()] if is_packed else [])

    return Case(
        "chunk_gated_delta_rule",
        f"{'packed' if is_packed else f'b{batch}'}-t{tokens}-h{heads}",
        make,
        batch * (tokens * (2 * (KEY_HEADS + heads) * WIDTH + 3 * heads) + 2 * heads * WIDTH**2),
        batch * tokens * heads * WIDTH * (6 * WIDTH + 8 * CHUNK),
        options={"output_final_state": True, "use_qk_l2norm_in_kernel": True},
        keywords=("seq_idx",) * is_packed,
        results=2,
        on_triton=False,
    ).in_training(0, 1, 2, 3, 4, traffic=2.7)


def step(batch: int) -> Case:
    def make() -> tuple[Any, ...]:
        (q, k), (v, z) = normal(2, batch, KEY_HEADS, WIDTH), normal(2, batch, HEADS, WIDTH)
        states = torch.randn(2 * batch, HEADS, WIDTH, WIDTH)
        slots = torch.arange(2 * batch).chunk(2)  # apart, so that every call gives the same result
        return q, k, v, *normal(2, batch, HEADS), z, states, *slots, *normal(2, HEADS), normal(WIDTH), 1e-6

    elements = batch * (CHANNELS + 2 * HEADS * (WIDTH + 1) + 4 * HEADS * WIDTH**2)
    return Case("gated_delta_rule_step", f"b{batch}", make, elements, on_triton=False)


CASES = (
    delta_rule(1, 8192),
    delta_rule(4, 4096),
    training(2, 2048, SMALL_HEADS),
    training(2, 4096, HEADS),
    training(1, sum(DOCUMENTS), SMALL_HEADS, is_packed=True),
    delta_rule(1, 1),
    delta_rule(64, 1),
    step(1),
    step(64),
)
