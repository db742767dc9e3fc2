"""The peers of products of float8."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from tilegym.bench.contest import Function, Yardstick
from tilegym.bench.peers.registry import Peers, compiled_reference, peers_for
from tilegym.cases import Case, fp8_gemm
from tilegym.cases.case import normal


@peers_for(*(case.name for case in fp8_gemm.CASES if case.op == "matmul"))
def _of_plain_float8(case: Case, backend: str) -> Peers:
    return {"cublas": lambda: _scaled_mm, **compiled_reference(case, backend)}


@peers_for("w8a8_block_fp8_matmul")
def _of_scaled_float8(case: Case, backend: str) -> Peers:
    def build() -> Yardstick:
        with torch.device("cuda"):
            return products_in_bf16(case, torch.cuda.get_device_properties().L2_cache_size)

    if case.label.startswith("m16-"):  # a step's layer has the peers of `quantized_linear`
        return {"cublas-bf16": build}
    return {"cublas-bf16": build, "cublas": _scaled_by_block}


def _scaled_by_block() -> Function:
    """cuBLAS wants the rows' scales transposed, which a quantiser could write at no cost. So that is not timed."""
    transposed = functools.cache(lambda scales: scales.T.contiguous().T)

    def product(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, _: None, dtype: torch.dtype) -> Tensor:
        return torch._scaled_mm(a, b.T, transposed(a_scales), b_scales.T, out_dtype=dtype)

    return product


def products_in_bf16(case: Case, cache_bytes: int) -> Yardstick:
    """Of the case's sizes. There are enough that none finds its operands cached."""
    x, weight, *_ = case.make()
    count = min(-(-2 * cache_bytes // (x.numel() + weight.numel())), 64)
    return Yardstick([functools.partial(F.linear, normal(*x.shape), normal(*weight.shape)) for _ in range(count)])


def _scaled_mm(a: Tensor, b: Tensor, *_: bool) -> Tensor:
    one = _one(a.device)
    return torch._scaled_mm(a, b.T, one, one, out_dtype=a.dtype)


@functools.cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), device=device)
