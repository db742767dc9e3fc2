"""The launcher of attention's backward pass: `prepare`, one kernel or for wide heads two, and `add_up`."""

import math
from ctypes import c_float, c_int32
from typing import Any

import torch
from torch import Tensor

from tilegym._layout import empty_heads_like
from tilegym.kernels.cuda.attention import WIDE, heads_of, shift_of
from tilegym.kernels.cuda.attention_backward_tasks import KEYS, schedule_for
from tilegym.kernels.cuda.launch import ELEMENTS, get_kernel
from tilegym.kernels.cuda.registration import implements_training_op
from tilegym.kernels.cuda.tensor_maps import TensorMap, aligned, has_aligned_rows
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.attention import named_options
from tilegym.kernels.shared.operands import cdiv

# As in the kernels.
_WIDE_QUERIES, _CLUSTER, _SLAB_ROWS, _THREADS, _PREPARING_THREADS = 128, 2, 16, 384, 256
_SHARED_BYTES = 227 * 1024


@implements_training_op
def attention_backward(
    wanted: list[bool],
    grad: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    sums: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    _sinks: None,
    *flat: Any,
) -> tuple[Tensor | None, ...]:
    grads = [empty_heads_like(x, x.shape[3]) if flag else None for flag, x in zip(wanted, (q, k, v), strict=False)]
    if q.numel() == 0 or k.numel() == 0:  # a tensor with no elements has no tensor map
        return *(None if gradient is None else gradient.zero_() for gradient in grads), None
    work = _Backward(_readable(q), _readable(k), _readable(v), _readable(grad), grads, named_options(*flat)[1])
    work.prepare(_readable(out), sums.contiguous(), None if grad_lse is None else grad_lse.contiguous())
    if work.is_wide:
        work.multiply_wide()
    else:
        work.multiply()
    work.add_up()
    return *grads, None


class _Backward:
    """One pass: its sizes, its scratch memory and its launches."""

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, grad: Tensor, grads: list[Tensor | None], options: dict[str, Any]
    ) -> None:
        (batch, heads, queries, features), (kv_heads, keys) = q.shape, k.shape[1:3]
        self.q, self.k, self.v, self.grad = q, k, v, grad
        self.grad_q, self.grad_k, self.grad_v = grads
        self.is_wide, self.width = features == WIDE, cdiv(features, 32) * 32
        self.step = 128 if self.width == 64 else 64  # queries
        self.scale = features**-0.5 if options["scale"] is None else options["scale"]
        shift = shift_of(queries, keys, options["causal"], options["q_offset"])
        self.problem = (batch, kv_heads, heads // kv_heads, queries, keys, shift)
        self.at_once = gpu_of(q).multiprocessors // (_CLUSTER if self.is_wide else 1)  # tasks
        shares, _ = self.schedule = schedule_for(self.problem, self.step, self.at_once)
        self.query_tiles, key_tiles = batch * heads * cdiv(queries, self.step), batch * kv_heads * cdiv(keys, KEYS)
        self.tasks = shares * key_tiles

        self.per_query = self._floats(self.query_tiles, 2, self.step)
        self.counters = None if self.is_wide else q.new_empty(1 + self.query_tiles, dtype=torch.int32)
        self.parts_q = None if self.is_wide else self._floats(1, self.query_tiles, self.step, self.width)
        self.parts_k, self.parts_v = (
            None if x is None or shares == 1 else self._floats(shares, key_tiles, KEYS, self.width) for x in grads[1:]
        )

    def prepare(self, out: Tensor, sums: Tensor, grad_lse: Tensor | None) -> None:
        arguments = (heads_of(out), heads_of(self.grad), sums[0], sums[1], grad_lse, self.per_query, self.counters)
        self._launch("_ends", "prepare", self.query_tiles, _PREPARING_THREADS, 0, *arguments)

    def multiply(self) -> None:
        outputs = (*self._key_gradients(), self.parts_q, self.counters)
        self._multiply("", min(self.tasks, self.at_once), (self.step, KEYS), outputs, self.schedule)

    def multiply_wide(self) -> None:
        if self.grad_k is not None or self.grad_v is not None:
            rows = (self.step, KEYS // _CLUSTER)
            self._multiply("_wide_keys", self.tasks * _CLUSTER, rows, self._key_gradients(), self.schedule)
        if self.grad_q is not None:
            blocks = math.prod(self.q.shape[:2]) * cdiv(self.q.shape[2], _WIDE_QUERIES)
            self._multiply("_wide_queries", blocks, (_WIDE_QUERIES, self.step), (heads_of(self.grad_q),), ())

    def add_up(self) -> None:
        pairs = ((self.grad_k, self.parts_k), (self.grad_v, self.parts_v), (self.grad_q, self.parts_q))
        jobs = [_unfinished(*pair) for pair in pairs]
        if slabs := sum(job[-1] for job in jobs):
            self._launch("_ends", "add_up", slabs, self.width, 0, *jobs, c_float(self.scale))

    def _floats(self, *shape: int) -> Tensor:
        return self.q.new_empty(shape, dtype=torch.float32)

    def _key_gradients(self) -> tuple[Any, ...]:
        return (heads_of(self.grad_k), self.parts_k), (heads_of(self.grad_v), self.parts_v)

    def _multiply(
        self, suffix: str, blocks: int, rows: tuple[int, int], outputs: tuple[Any, ...], schedule: tuple[int, ...]
    ) -> None:
        """`rows` are the queries, and the keys, that one copy moves."""
        maps = [TensorMap(x, rows[0]) for x in (self.q, self.grad)] + [TensorMap(x, rows[1]) for x in (self.k, self.v)]
        numbers = (c_float(self.scale * math.log2(math.e)), *map(c_int32, (*self.problem, *schedule)))
        name = f"attention_backward{suffix}"
        self._launch(suffix, name, blocks, _THREADS, _SHARED_BYTES, *maps, self.per_query, *outputs, *numbers)

    def _launch(self, suffix: str, name: str, *arguments: Any) -> None:
        macros = {"ELEMENT": ELEMENTS[self.q.dtype], "FEATURES": self.width, "QUERIES": self.step}
        get_kernel(f"attention_backward{suffix}.cu", name, **macros).launch(self.q.get_device(), *arguments)


def _readable(x: Tensor) -> Tensor:
    return aligned(x if has_aligned_rows(x, may_repeat=False) else x.contiguous())


def _unfinished(gradient: Tensor | None, parts: Tensor | None) -> tuple[Any, ...]:
    """The `Unfinished` of attention_backward_ends.cu. It ends with the count of slabs."""
    if gradient is None or parts is None:
        return heads_of(None), None, 0, 0, 0
    shares, tiles, rows, _ = parts.shape
    slabs = tiles * rows // _SLAB_ROWS
    return heads_of(gradient), parts, shares, slabs // math.prod(gradient.shape[:2]), slabs
