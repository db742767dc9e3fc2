"""The peers of products with quantised weights. Each may first repack a weight as it likes, which is not timed."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilegym import ops
from tilegym.bench.contest import Function, Yardstick
from tilegym.bench.peers.copy import copy_of_the_same_bytes
from tilegym.bench.peers.registry import Peers, peers_for
from tilegym.cases import Case
from tilegym.cases.case import DTYPE
from tilegym.ops import QuantizedWeight

Layer = Callable[[Tensor], Tensor]

_BOUND_BY_PRODUCTS_FROM = 300  # FLOPs to a byte, on an H100

peers_for("dequantize")(copy_of_the_same_bytes)


@peers_for("quantized_linear")
def _of_product(case: Case, backend: str) -> Peers:
    if case.flops > _BOUND_BY_PRODUCTS_FROM * case.bytes:
        of_nf4: Peers = {"bitsandbytes": lambda: _repacking(_bitsandbytes)} if case.label.startswith("nf4") else {}
        return {"dequantize+cublas": lambda: _UnpackedForEachPass.apply, **of_nf4}
    if case.label.startswith("int4"):
        return {"int4pack": lambda: _repacking(_int4pack), "gemlite": lambda: _repacking(_gemlite)}
    if case.label.startswith("nf4"):
        return {"bitsandbytes": lambda: _repacking(_bitsandbytes)}
    return {"scaled_mm": lambda: _scaled_products(case)}


class _UnpackedForEachPass(torch.autograd.Function):
    """The fastest unpacking there is, and then cuBLAS. As in QLoRA, no copy is kept between the passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: QuantizedWeight) -> Tensor:
        ctx.weight = weight
        return x @ ops.dequantize(weight, x.dtype, backend="auto").T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ ops.dequantize(ctx.weight, grad.dtype, backend="auto"), None


def nf4_state(weight: QuantizedWeight) -> Any:
    """bitsandbytes' `QuantState`, for a weight with double quantisation."""
    state, nested = importlib.import_module("bitsandbytes.functional").QuantState, weight.nested
    assert nested is not None
    inner = state(nested.scales, code=nested.codebook, blocksize=nested.block, dtype=torch.float32)
    shape = torch.Size(weight.shape)
    return state(weight.scales.flatten(), shape, weight.codebook, weight.block[1], "nf4", DTYPE, nested.offset, inner)


def _repacking(repack: Callable[[QuantizedWeight], Layer]) -> Function:
    layers: dict[Tensor, Layer] = {}

    def product(x: Tensor, weight: QuantizedWeight) -> Tensor:
        if weight.codes not in layers:
            layers[weight.codes] = repack(weight)
        return layers[weight.codes](x)

    return product


def _nibbles(weight: QuantizedWeight) -> Tensor:
    pairs = weight.codes.view(torch.uint8)
    return torch.stack((pairs & 15, pairs >> 4), -1).flatten(1)


def _int4pack(weight: QuantizedWeight) -> Layer:
    codes, scales = _nibbles(weight), weight.scales.T
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    scales_and_offsets = torch.stack((scales, torch.zeros_like(scales)), -1).contiguous()
    return lambda x: torch._weight_int4pack_mm(x, packed, weight.block[1], scales_and_offsets)


def _gemlite(weight: QuantizedWeight) -> Layer:
    builder = importlib.import_module("gemlite.helper").A16W4_HQQ_INT(weight.codes.device, DTYPE)
    return builder.from_weights(_nibbles(weight), weight.scales, torch.full_like(weight.scales, 8))


def _bitsandbytes(weight: QuantizedWeight) -> Layer:
    library, state = importlib.import_module("bitsandbytes"), nf4_state(weight)
    return lambda x: library.matmul_4bit(x, weight.codes.view(1, -1), state)


def _scaled_products(case: Case) -> Yardstick:
    """With a scale for each row of both sides, on inputs that are float8 already: less work than a layer has."""

    def call() -> Callable[[], Tensor]:
        x, weight = case.make()
        scales = torch.ones(len(x), 1), torch.ones(1, weight.out_features)
        return functools.partial(torch._scaled_mm, x.to(weight.codes.dtype), weight.codes.T, *scales, out_dtype=DTYPE)

    count = min(-(-4 * torch.cuda.get_device_properties().L2_cache_size // case.bytes), 64)
    with torch.device("cuda"):
        return Yardstick([call() for _ in range(count)])
