"""The MLP of Qwen2-7B in the usual formats, as its checkpoints store them. `elements` counts pairs of bytes."""

from dataclasses import replace
from typing import Any

import torch

from tilegym.cases.case import DTYPE, Case, normal
from tilegym.ops import QuantizedWeight
from tilegym.testing.quantized import random_weight

NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip

# Each format's variant of `random_weight`, and the bits that a value takes with its share of the scales.
_FORMATS = {
    "int4": ("uint4", 4 + 16 / 128),
    "nf4": ("codebook4-nested", 4 + 8 / 64 + 32 / (64 * 256)),
    "fp8": ("e4m3", 8),
    "fp8-blocks": ("e4m3-blocks", 8 + 32 / 128**2),
    "mxfp4": ("mxfp4", 4 + 8 / 32),
}


def weight_in(format_name: str, *shape: int) -> QuantizedWeight:
    weight = random_weight(_FORMATS[format_name][0], *shape)
    return weight._replace(codebook=torch.tensor(NF4)) if format_name == "nf4" else weight


def _packed(format_name: str, n: int, k: int) -> int:
    return round(n * k * _FORMATS[format_name][1] / 16)


def unpacking(format_name: str, n: int, k: int) -> Case:
    def make() -> tuple[Any, ...]:
        return weight_in(format_name, n, k), DTYPE

    return Case("dequantize", f"{format_name}-{n}x{k}", make, _packed(format_name, n, k) + n * k, on_triton=False)


def product(format_name: str, m: int, n: int, k: int) -> Case:
    def make() -> tuple[Any, ...]:
        return normal(m, k), weight_in(format_name, n, k)

    label, elements = f"{format_name}-m{m}-n{n}-k{k}", _packed(format_name, n, k) + m * (n + k)
    return Case("quantized_linear", label, make, elements, 2 * m * n * k, on_triton=False)


def _with_and_without_gradients(case: Case) -> tuple[Case, Case]:
    """The weight is frozen, so the backward pass is one more product."""
    return case, replace(case.in_training(0, traffic=2), flops=2 * case.flops)


CASES = (
    *(unpacking(format_name, 18944, 3584) for format_name in ("int4", "nf4")),
    product("int4", 16, 3584, 18944),
    *(product(format_name, 1, 3584, 18944) for format_name in ("int4", "nf4", "fp8", "fp8-blocks")),
    *(
        case
        for format_name in ("int4", "nf4")
        for m in (512, 4096)
        for case in _with_and_without_gradients(product(format_name, m, 18944, 3584))
    ),
)
