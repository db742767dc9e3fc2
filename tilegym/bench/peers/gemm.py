"""The peers of many products at once, of products of float8, and of what prepares their operands."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from tilegym.bench.contest import Yardstick
from tilegym.bench.peers.copy import copy_of_the_same_bytes
from tilegym.bench.peers.registry import Peers, compiled_reference, peers_for
from tilegym.cases import Case, quantize
from tilegym.cases.case import normal

peers_for("transpose", "per_token_group_quant_fp8", "nvfp4_quantize")(copy_of_the_same_bytes)


@peers_for("bmm", "group_gemm")
def _of_products(case: Case, backend: str) -> Peers:
    """Their references are `torch.bmm`, and a `torch.mm` for each pair."""
    return {"cublas": lambda: functools.partial(case.call, backend="pytorch")}


@peers_for("ragged_bmm")
def _of_ragged_product(case: Case, backend: str) -> Peers:
    return {"grouped_mm": lambda: _grouped_mm, **compiled_reference(case, backend)}


@peers_for(*(case.name for case in quantize.CASES if case.op == "matmul"))
def _of_plain_float8(case: Case, backend: str) -> Peers:
    return {"cublas": lambda: _scaled_mm, **compiled_reference(case, backend)}


@peers_for("w8a8_block_fp8_matmul")
def _of_scaled_float8(case: Case, backend: str) -> Peers:
    def build() -> Yardstick:
        with torch.device("cuda"):
            return products_in_bf16(case, torch.cuda.get_device_properties().L2_cache_size)

    return {"cublas-bf16": build}


def products_in_bf16(case: Case, cache_bytes: int) -> Yardstick:
    """Of the case's sizes. There are enough that none finds its operands cached."""
    x, weight, *_ = case.make()
    count = min(-(-2 * cache_bytes // (x.numel() + weight.numel())), 64)
    return Yardstick([functools.partial(F.linear, normal(*x.shape), normal(*weight.shape)) for _ in range(count)])


def _grouped_mm(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return F.grouped_mm(a, b.mT, offs=offsets[1:])


def _scaled_mm(a: Tensor, b: Tensor, *_: bool) -> Tensor:
    one = _one(a.device)
    return torch._scaled_mm(a, b.T, one, one, out_dtype=a.dtype)


@functools.cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), device=device)
