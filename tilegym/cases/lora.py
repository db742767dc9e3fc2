"""Adapters of rank 16 in fp32 on the gate and up of Qwen2-7B."""

from typing import Any

from tilegym.cases.case import Case, normal

RANK, HIDDEN, INNER = 16, 3584, 18944


def shrink(rows: int) -> Case:
    def make() -> tuple[Any, ...]:
        return normal(rows, HIDDEN), list(normal(2, RANK, HIDDEN, std=HIDDEN**-0.5).float())

    return Case("lora_shrink", f"m{rows}", make, rows * HIDDEN + 4 * RANK * (HIDDEN + rows), on_triton=False)


def expand(rows: int) -> Case:
    def make() -> tuple[Any, ...]:
        ups = normal(2, INNER, RANK, std=RANK**-0.5).float()
        return normal(1, rows, 2 * RANK).float(), list(ups), list(normal(2, rows, INNER))

    elements = 3 * rows * INNER + 4 * RANK * (INNER + rows)
    return Case("lora_expand", f"m{rows}-gated", make, elements, options={"activation": "silu"}, on_triton=False)


CASES = (shrink(8192), expand(8192))
