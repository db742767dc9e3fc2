"""Sorting calls into buckets, for which the tuning tables say which backend is fastest.

Lengths count by their size class, and a model's sizes by the next power of two. A call with ragged or strided rows is
in no bucket: kernels treat those differently, and none was measured.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tilegym.backend.implementation import Args, Options, needs_gradient
from tilegym.backend.op import get_op
from tilegym.backend.plans import forget_plans
from tilegym.backend.tracing import is_traced, run_while_tracing
from tilegym.configs import describe_gpu, size_class, tables

Sizes = tuple[tuple[int, ...], tuple[int, ...], tuple[Tensor, ...]]  # lengths, widths, and the tensors that count

_OPTIONS_THAT_COUNT = (
    "causal", "window", "softcap", "sinks", "key_mask", "kv_lens", "segment_ids", "bias", "alibi_slopes", "residual",
    "w1_bias", "w1_scale",
)  # fmt: skip


def _rows(x: Tensor, *_: Any, dim: int = -1, **__: Any) -> Sizes | None:
    return ((math.prod(x.shape[:-1]),), (x.shape[-1],), (x,)) if x.ndim and dim in (-1, x.ndim - 1) else None


def _projection(x: Tensor, weight: Tensor, *_: Any, **__: Any) -> Sizes:
    return (math.prod(x.shape[:-1]),), tuple(weight.shape), (x, weight)


def _normed_projection(x: Tensor, norm_weight: Tensor, eps: float, weight: Tensor, *_: Any, **__: Any) -> Sizes:
    return _projection(x, weight)


def _matmul(a: Tensor, b: Tensor, trans_a: bool, trans_b: bool) -> Sizes | None:
    return None if trans_a or trans_b else ((a.shape[0],), (b.shape[1], b.shape[0]), (a, b))


def _attention(q: Tensor, k: Tensor, v: Tensor, **_: Any) -> Sizes:
    return (q.shape[2], k.shape[2], q.shape[0] * q.shape[1]), (q.shape[3], v.shape[3]), (q, k, v)


def _heads(q: Tensor, *_: Any, **__: Any) -> Sizes:
    """`[B,H,S,D]`, or a step's `[B,H,D]`."""
    return (q.shape[0] * math.prod(q.shape[2:-1]),), (q.shape[1], q.shape[-1]), (q,)


def _experts(x: Tensor, w1: Tensor, w2: Tensor, *_: Any, **__: Any) -> Sizes:
    return (x.shape[0],), tuple(w2.shape), (x, w1, w2)


_SIZES: dict[str, Callable[..., Sizes | None]] = {
    **dict.fromkeys(("softmax", "rms_norm", "add_rms_norm", "gated_activation", "cross_entropy"), _rows),
    **dict.fromkeys(("linear", "gated_linear", "fused_linear_cross_entropy", "w8a8_block_fp8_matmul"), _projection),
    **dict.fromkeys(("norm_linear", "norm_gated_linear", "norm_qkv"), _normed_projection),
    **dict.fromkeys(("rope", "attention_step"), _heads),
    "matmul": _matmul,
    "attention": _attention,
    "fused_moe": _experts,
}


def bucket_of(op: str, args: Args, options: Options) -> str | None:
    """Such as "linear bfloat16 4096 by 65536x4096 residual"."""
    sizes = _SIZES[op](*args, **options) if op in _SIZES else None
    if sizes is None or not all(_is_static(x) and x.stride(-1) == 1 and x.shape[-1] % 16 == 0 for x in sizes[2]):
        return None
    lengths = "x".join([str(size_class(length)) for length in sizes[0]])
    widths = "x".join([str(_power_of_2(width)) for width in sizes[1]])
    flags = [name for name in _OPTIONS_THAT_COUNT if options.get(name) is not None and options.get(name) is not False]
    if op == "attention_step":
        flags = []
    if needs_gradient(*args, *options.values()):
        flags.append("training")
    return " ".join([op, str(args[0].dtype).removeprefix("torch."), lengths, "by", widths, *flags])


def _is_static(x: Tensor) -> bool:
    """A bucket for a symbolic size would make torch.compile start again at each of its edges."""
    if not is_traced():
        return True
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return all([has_static_value(size) for size in x.shape])  # noqa: C419 (a list, for Dynamo)


def _power_of_2(width: int) -> int:
    limit = 1
    while limit < width:
        limit *= 2
    return limit


def _measured(op: str) -> Callable[[Args, Options], tuple[str, ...]]:
    def fastest_first(args: Args, options: Options) -> tuple[str, ...]:
        device = args[0].get_device() if args[0].is_cuda else -1
        if not _has_entries(device, op) or (bucket := bucket_of(op, args, options)) is None:
            return ()
        return _backends(device, bucket)

    return fastest_first


@run_while_tracing
def _has_entries(device: int, op: str) -> bool:
    return op in _rankings(device)


@run_while_tracing
def _backends(device: int, bucket: str) -> tuple[str, ...]:
    return _rankings(device)[bucket.partition(" ")[0]].get(bucket, ())


@functools.cache
def _rankings(device: int) -> dict[str, dict[str, tuple[str, ...]]]:
    rankings: dict[str, dict[str, tuple[str, ...]]] = {}
    for bucket, entry in tables.entries_for(gpu_name(device)).items():
        rankings.setdefault(bucket.partition(" ")[0], {})[bucket] = entry.backends
    return rankings


def gpu_name(device: int) -> str:
    return "" if device < 0 else describe_gpu(device).name


tables.on_change += [_rankings.cache_clear, forget_plans]
for _op in _SIZES:
    get_op(_op).measured = _measured(_op)
