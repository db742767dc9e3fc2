"""Random quantised weights, in each format and in the layouts that checkpoints have."""

from typing import Any

import torch
from torch import Tensor

from tilegym._quantized import FORMATS, NestedScales, QuantizedWeight

# A format, alone or with what sets a variant of it apart. "gptq" is stored transposed, with fp16 scales.
EXPERT_VARIANTS = (
    "uint4", "uint4-zeros", "uint4-gptq", "uint8", "uint8-zeros", "uint8-gptq", "awq4", "int8", "int8-zeros", "e4m3",
    "e4m3-blocks", "codebook4", "mxfp4",
)  # fmt: skip
VARIANTS = (*EXPERT_VARIANTS, "codebook4-nested")

_USUAL_GROUPS = {"uint4": 128, "uint8": 128, "awq4": 128, "int8": None, "e4m3": None, "codebook4": 64, "mxfp4": 32}
_TYPICAL_VALUES = {"uint4": 5, "uint8": 80, "awq4": 5, "int8": 80, "e4m3": 64, "codebook4": 0.6, "mxfp4": 3}


def random_weight(
    variant: str,
    *shape: int,
    group: int | str | None = "usual",
    scale_dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> QuantizedWeight:
    """One of `VARIANTS` that stands for `[N,K]` or `[E,N,K]`, with values of about `K ** -0.5`.

    Args:
        group: the columns that share a scale, or None for a whole row. "e4m3-blocks" has that many rows in a block.
        scale_dtype: by default, what checkpoints of that variant have.
    """
    if variant not in VARIANTS:
        raise ValueError(f"variant: expected one of {VARIANTS}, got {variant!r}")
    (name, _, feature), (*stack, n, k) = variant.partition("-"), shape
    if isinstance(group, str):
        group = 128 if feature == "blocks" else _USUAL_GROUPS[name]
    block = (group or max(n, 1) if feature == "blocks" else 1, group or max(k, 1))
    blocks = (*stack, -(-n // block[0]), -(-k // block[1]))
    bits, storage = FORMATS[name]
    per_element, is_transposed = 8 * storage.itemsize // bits, feature == "gptq" or name == "awq4"
    if (n if name == "awq4" else k) % per_element:
        raise ValueError(f"shape: {name} packs {per_element} codes in an element, and {shape} does not fill them")

    def stored(x: Tensor) -> Tensor:
        return x.mT.contiguous().mT if is_transposed else x

    def any_bits(dtype: torch.dtype, *size: int) -> Tensor:
        limits = torch.iinfo(dtype)
        return stored(torch.randint(limits.min, limits.max + 1, size, dtype=dtype, device=device))

    def uniform(*size: int) -> Tensor:
        return torch.rand(size, dtype=torch.float32, device=device)

    if name == "e4m3":
        codes = (torch.randn(shape, dtype=torch.bfloat16, device=device) * 64).clamp(-448, 448).to(storage)
    else:
        codes = any_bits(storage, *stack, *((n // 8, k) if name == "awq4" else (n, k // per_element)))
    size, fields = max(k, 1) ** -0.5 / _TYPICAL_VALUES[name], dict[str, Any]()
    scales = (0.5 + uniform(*blocks)) * size
    if feature in ("zeros", "gptq") or name == "awq4":
        fields["zeros"] = any_bits(storage, *stack, -(-blocks[-2] // per_element), blocks[-1])
    if name == "codebook4":
        fields["codebook"] = 2 * uniform(16) - 1
    if name == "mxfp4":
        scales = (scales.log2().round() + 127).to(torch.uint8)
    elif feature == "nested":
        outer = (0.25 + uniform(-(-scales.numel() // 256)) / 2) * size
        fields["nested"] = NestedScales(2 * uniform(256) - 1, outer, outer.new_full((), size), 256)
        scales = any_bits(torch.uint8, *blocks)
    else:
        usual = torch.float32 if name == "codebook4" or feature == "blocks" else torch.bfloat16
        scales = stored(scales.to(scale_dtype or (torch.float16 if is_transposed else usual)))
    return QuantizedWeight(name, codes, scales, block, **fields)
