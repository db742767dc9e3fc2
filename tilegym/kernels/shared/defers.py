"""Where "auto" leaves a call to PyTorch, if no table has a measurement of it. Each gives the reason, or None."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilegym.backend.implementation import Args, Options, needs_gradient
from tilegym.backend.op import get_op
from tilegym.backend.tracing import run_while_tracing
from tilegym.configs import DECODING_ROWS, MEASURED_ARCH, describe_gpu
from tilegym.kernels.pytorch.attention import is_plain
from tilegym.kernels.shared.operands import cdiv, suits_tma

_FEWEST_ROWS = 16  # up to which every backend has a kernel that is bound by reading the weights
_BOUND_BY_MEMORY_UNTIL = 128  # rows, on Hopper
_SMALL_WEIGHT = 2**23  # elements, up to which the launches that a fused product saves outweigh cuBLAS's speed
_TRAINED_GATE_PAYS_FROM = 512  # rows
_PAIRWISE_PAYS_UNTIL = 512  # tokens
_FLOAT8_TILE = 256  # the side of the square that two multiprocessors make together on `cuda`
_LONG_PROMPT = 1024  # queries
_AS_FAST = "cuBLAS is as fast on this shape"
_UNTUNED = "its kernel is tuned for 16-bit floats on Hopper, and PyTorch's is tuned for this"

_CUDA_LEADS_AT = (*range(72, 128, 8), 256)  # head dims that no table knows, at which it takes long prompts
_CUDA_TRAINS_FROM = 128  # queries, at any head dim that it takes


def softmax(x: Tensor, *, dim: int) -> str | None:
    if not x.is_cuda or x.ndim == 0:
        return None
    if x.stride(dim) != 1:
        return "its kernel reads along dense rows, and PyTorch's needs no transpose"
    width = x.shape[dim]
    return "its kernel is tuned for rows of 128 or more, in multiples of 16" if width < 128 or width % 16 else None


def matmul(a: Tensor, b: Tensor, trans_a: bool, trans_b: bool) -> str | None:
    if a.element_size() == 1:  # the reference widens float8
        m, n = a.shape[1 if trans_a else 0], b.shape[0 if trans_b else 1]
        return many_float8_tiles("matmul", m, n, (a, b, trans_a, trans_b), {})
    if a.is_cuda and a.shape[1 if trans_a else 0] > _FEWEST_ROWS:
        return _AS_FAST
    return _untuned(a.T if trans_a else a, b if trans_b else b.T)


def many_float8_tiles(op: str, m: int, n: int, args: Args, options: Options) -> str | None:
    """Only in favour of `cuda`. Its large tiles run in waves, and pay if the result fills more than half of those."""
    if not args[0].is_cuda:
        return None
    at_once = max(_multiprocessors(args[0].get_device()) // 2, 1)
    waves = cdiv(cdiv(m, _FLOAT8_TILE) * cdiv(n, _FLOAT8_TILE), at_once)
    if 2 * m * n <= waves * at_once * _FLOAT8_TILE**2:
        return None
    return "the `cuda` kernel is faster on this many tiles" if _cuda_serves(op, args, options) else None


def bmm(a: Tensor, *_: Any) -> str | None:
    return _AS_FAST if a.is_cuda else None


def group_gemm(group_A: list[Tensor], group_B: list[Tensor], **_: Any) -> str | None:
    is_tuned = not group_A[0].is_cuda or (_is_tuned_for(group_A[0]) and suits_tma(*group_A, *group_B))
    return None if is_tuned else _UNTUNED


@dataclass(frozen=True)
class Projections:
    """The same for a backend's projections, by its limits in rows. With gradients the backward pass decides."""

    few_rows: int  # that its kernel for few rows takes
    stacked_rows: int  # up to which several products of the same rows share a launch
    gate_pays_from: int

    def linear(self, x: Tensor, weight: Tensor, *_: Any, **__: Any) -> str | None:
        most = _FEWEST_ROWS if needs_gradient(x, weight) else self.few_rows
        if weight.numel() > _SMALL_WEIGHT:
            most = min(most, _BOUND_BY_MEMORY_UNTIL)
        return _AS_FAST if x.is_cuda and math.prod(x.shape[:-1]) > most else _untuned(x, weight)

    def gated_linear(self, x: Tensor, gate_weight: Tensor, *_: Any, **__: Any) -> str | None:
        pays_from = _TRAINED_GATE_PAYS_FROM if needs_gradient(x, gate_weight) else self.gate_pays_from
        saves_passes = math.prod(x.shape[:-1]) >= pays_from and gate_weight.shape[0] % 8 == 0
        return _untuned(x, gate_weight) if saves_passes else self.linear(x, gate_weight)

    def norm_linear(self, x: Tensor, gains: Tensor, eps: float, weight: Tensor, *_: Any, **__: Any) -> str | None:
        return self.linear(x, weight)

    def norm_gated_linear(self, x: Tensor, gains: Tensor, eps: float, weight: Tensor, *_: Any, **__: Any) -> str | None:
        return self.gated_linear(x, weight)

    def norm_qkv(self, x: Tensor, gains: Tensor, eps: float, weight: Tensor, *_: Any, **__: Any) -> str | None:
        return _untuned(x, weight) if math.prod(x.shape[:-1]) <= self.stacked_rows else self.linear(x, weight)


def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> str | None:
    if needs_gradient(q, k, v) and q.shape[2] >= _CUDA_TRAINS_FROM and _cuda_serves("attention", (q, k, v), options):
        return "the `cuda` kernels train faster"
    if q.shape[3] in _CUDA_LEADS_AT and q.shape[2] >= _LONG_PROMPT and _cuda_serves("attention", (q, k, v), options):
        return "the `cuda` kernel is faster on long prompts"
    return _UNTUNED if q.is_cuda and not _is_tuned_for(q) and is_plain(q, k, **options) else None


def pairwise_router(logits: Tensor, *_: Any, **__: Any) -> str | None:
    is_many = logits.is_cuda and logits.shape[0] > _PAIRWISE_PAYS_UNTIL
    return "its kernel is for the few tokens of decoding, and PyTorch's is faster on many" if is_many else None


def _cuda_serves(op: str, args: Args, options: Options) -> bool:
    return get_op(op).refusal("cuda", args, options) is None and _compiles_on_cuda(op)


@run_while_tracing
def _compiles_on_cuda(op: str) -> bool:
    return get_op(op).compile_failure("cuda") is None


def _untuned(x: Tensor, weight: Tensor) -> str | None:
    if not x.is_cuda:
        return None
    if not (_is_tuned_for(x) or _is_decoding(x, weight)):
        return _UNTUNED
    is_ordinary = weight.stride(1) == 1 and suits_tma(weight)
    return None if is_ordinary else "its kernel is tuned for weights with dense rows that start on 16-byte boundaries"


def _is_decoding(x: Tensor, weight: Tensor) -> bool:
    """Whether reading the weight sets the product's time. Its kernels need nothing that only Hopper has."""
    is_few = math.prod(x.shape[:-1]) <= DECODING_ROWS
    return x.dtype != torch.float32 and is_few and not needs_gradient(x, weight)


def _is_tuned_for(x: Tensor) -> bool:
    """Whether the tensor-core kernels were measured against cuBLAS and cuDNN on this GPU and dtype."""
    return x.dtype != torch.float32 and _arch(x.get_device()) == MEASURED_ARCH


@run_while_tracing
def _arch(index: int) -> int:
    return describe_gpu(index).arch


@run_while_tracing
def _multiprocessors(index: int) -> int:
    return describe_gpu(index).multiprocessors
