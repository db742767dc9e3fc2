"""Sorting calls into buckets, for which the tuning tables say which backend is fastest.

Lengths count by their size class, and a model's sizes by the next power of two. A call with ragged or strided rows is
in no bucket: kernels treat those differently, and none was measured.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from tilegym.backend.implementation import Args, Options, needs_gradient
from tilegym.backend.plans import forget_plans
from tilegym.backend.tracing import is_traced, run_while_tracing
from tilegym.configs import describe_gpu, size_class, tables

_OPTIONS_THAT_COUNT = (
    "causal", "window", "softcap", "sinks", "key_mask", "kv_lens", "segment_ids", "bias", "alibi_slopes", "residual",
    "w1_bias", "w1_scale",
)  # fmt: skip


class Sizes(NamedTuple):
    lengths: tuple[int, ...]
    widths: tuple[int, ...]
    tensors: tuple[Tensor, ...]  # whose rows have to be dense
    rounds_widths: bool = True  # False where a width has other kernels than the next power of two


@dataclass(frozen=True)
class Buckets:
    """An op's buckets. `sizes` takes its arguments. Tuning tables store the names, so those must not change."""

    sizes: Callable[..., Sizes | None]
    options: tuple[str, ...] = _OPTIONS_THAT_COUNT  # a bucket's name lists those that are set

    def name(self, op: str, args: Args, options: Options) -> str | None:
        """Such as "linear bfloat16 4096 by 65536x4096 residual"."""
        sizes = self.sizes(*args, **options)
        if sizes is None or not all(
            _is_static(x) and x.stride(-1) == 1 and x.shape[-1] % 16 == 0 for x in sizes.tensors
        ):
            return None
        lengths = "x".join([str(size_class(length)) for length in sizes.lengths])
        widths = "x".join([str(_power_of_2(width) if sizes.rounds_widths else width) for width in sizes.widths])
        flags = [name for name in self.options if options.get(name) is not None and options.get(name) is not False]
        if needs_gradient(*args, *options.values()):
            flags.append("training")
        return " ".join([op, str(args[0].dtype).removeprefix("torch."), lengths, "by", widths, *flags])

    def fastest_first(self, op: str, args: Args, options: Options) -> tuple[str, ...]:
        device = args[0].get_device() if args[0].is_cuda else -1
        if not _has_entries(device, op) or (bucket := self.name(op, args, options)) is None:
            return ()
        return _backends(device, bucket)


def row_sizes(x: Tensor, *_: Any, dim: int = -1, **__: Any) -> Sizes | None:
    return Sizes((math.prod(x.shape[:-1]),), (x.shape[-1],), (x,)) if x.ndim and dim in (-1, x.ndim - 1) else None


def projection_sizes(x: Tensor, weight: Tensor, *_: Any, **__: Any) -> Sizes:
    return Sizes((math.prod(x.shape[:-1]),), tuple(weight.shape), (x, weight))


def head_sizes(q: Tensor, *_: Any, **__: Any) -> Sizes:
    """`[B,H,S,D]`, or a decoding step's `[B,H,D]`."""
    return Sizes((q.shape[0] * math.prod(q.shape[2:-1]),), (q.shape[1], q.shape[-1]), (q,))


BY_ROWS, BY_PROJECTION = Buckets(row_sizes), Buckets(projection_sizes)


def _is_static(x: Tensor) -> bool:
    """A bucket for a symbolic size would make torch.compile recompile whenever a size left it."""
    if not is_traced():
        return True
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return all([has_static_value(size) for size in x.shape])  # noqa: C419 (a list, for Dynamo)


def _power_of_2(width: int) -> int:
    limit = 1
    while limit < width:
        limit *= 2
    return limit


@run_while_tracing
def _has_entries(device: int, op: str) -> bool:
    return op in _rankings(device)


@run_while_tracing
def _backends(device: int, bucket: str) -> tuple[str, ...]:
    return _rankings(device)[bucket.partition(" ")[0]].get(bucket, ())


@functools.cache
def _rankings(device: int) -> dict[str, dict[str, tuple[str, ...]]]:
    rankings: dict[str, dict[str, tuple[str, ...]]] = {}
    for bucket, entry in tables.entries_for(*name_and_arch(device)).items():
        rankings.setdefault(bucket.partition(" ")[0], {})[bucket] = entry.backends
    return rankings


def name_and_arch(device: int) -> tuple[str, int | None]:
    return ("", None) if device < 0 else (describe_gpu(device).name, describe_gpu(device).arch)


tables.on_change += [_rankings.cache_clear, forget_plans]
