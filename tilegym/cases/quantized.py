"""The MLP of Qwen2-7B in four bits, with a bf16 scale for each 128 columns. `elements` counts pairs of bytes."""

from typing import Any

from tilegym.cases.case import DTYPE, Case, normal
from tilegym.testing.quantized import random_weight


def _packed(n: int, k: int) -> int:
    return n * k // 4 + n * k // 128


def unpacking(n: int, k: int) -> Case:
    def make() -> tuple[Any, ...]:
        return random_weight("uint4", n, k), DTYPE

    return Case("dequantize", f"uint4-{n}x{k}", make, _packed(n, k) + n * k, on_triton=False)


def product(m: int, n: int, k: int) -> Case:
    def make() -> tuple[Any, ...]:
        return normal(m, k), random_weight("uint4", n, k)

    elements = _packed(n, k) + m * (n + k)
    return Case("quantized_linear", f"uint4-{m}x{n}x{k}", make, elements, 2 * m * n * k, on_triton=False)


CASES = (unpacking(18944, 3584), product(16, 3584, 18944))
