"""The launcher of `sampling.cu`."""

from ctypes import c_double, c_float, c_int32, c_int64
from typing import Any

import torch
from torch import Tensor

from tilegym.kernels.cuda.launch import ELEMENTS, get_kernel
from tilegym.kernels.cuda.registration import implements
from tilegym.kernels.cuda.rows import MAX_CLUSTER, declines_rows
from tilegym.kernels.cuda.tensor_maps import ALIGNMENT, aligned
from tilegym.kernels.shared.sampling import log_of, reciprocal

THREADS = 512
_MOST_LISTED_K = 128  # half of the kernel's groups


def _declines(scores: Tensor, delays: Tensor | None, **_: Any) -> str | None:
    if delays is not None and delays.dtype != torch.float32:
        return "it takes delays in fp32"
    return declines_rows(scores) or (None if delays is None else declines_rows(delays))


def _defers(*_: Any, top_k: int | None, top_p: float | None, **__: Any) -> str | None:
    is_quick = top_p is None if top_k is None else top_k <= _MOST_LISTED_K
    return None if is_quick else f"without a top-k of up to {_MOST_LISTED_K}, it has to bisect"


@implements("choose_tokens", declines=_declines, defers=_defers, leads=True)
def choose_tokens(
    scores: Tensor,
    delays: Tensor | None,
    *,
    temperature: float,
    top_k: int | None,
    top_p: float | None,
    min_p: float | None,
) -> Tensor:
    rows, vocabulary = scores.shape
    out = scores.new_empty((2, rows), dtype=torch.int64)
    if rows:
        scores, delays = aligned(scores), None if delays is None else aligned(delays)
        kind = {"RACES": int(delays is not None), "CUTS": int(top_k is not None or top_p is not None)}
        macros: dict[str, Any] = {"ELEMENT": ELEMENTS[scores.dtype], "CLUSTER": MAX_CLUSTER, "THREADS": THREADS, **kind}
        run = ALIGNMENT // scores.itemsize
        inputs = (scores, c_int64(scores.stride(0) // run), c_int32(vocabulary // run))
        noise = (delays, c_int64(0 if delays is None else delays.stride(0)))
        limits = (c_int32(top_k or 0), c_double(1 if top_p is None else top_p), c_float(log_of(min_p)))
        arguments = (*inputs, *noise, c_float(reciprocal(temperature)), *limits, out)
        kernel = get_kernel("sampling.cu", "choose_tokens", **macros)
        kernel.launch(scores.get_device(), rows * MAX_CLUSTER, THREADS, 0, *arguments)
    return out
