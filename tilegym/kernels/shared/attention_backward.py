"""Attention's backward pass: one launch for the queries' gradient, and then one or two for the keys' and values'."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilegym._layout import empty_heads_like
from tilegym.kernels.registration import KernelBackend
from tilegym.kernels.shared.attention import Offsets, Options, Scoring, encode_options, named_options, with_a_key
from tilegym.kernels.shared.operands import suits_tma
from tilegym.kernels.shared.rms_norm import SumRows, sum_into


@dataclass(frozen=True)
class Backward:
    """One pass's tensors. A gradient that nobody wants is None."""

    q: Tensor
    k: Tensor
    v: Tensor
    grad: Tensor
    grad_lse: Tensor | None
    out: Tensor
    sums: Tensor
    sinks: Tensor | None
    offsets: Offsets | None
    options: Options
    scoring: Scoring
    grad_q: Tensor | None
    grad_k: Tensor | None
    grad_v: Tensor | None
    wants_sinks: bool

    def key_launches(
        self, blocks: int, resident: int, features: int, sum_parts: SumRows
    ) -> Iterator[tuple[Tensor | None, Tensor | None, int]]:
        """Where each launch writes for k and for v, and into how many shares it splits a KV head's query heads.

        `features` is the width of both tiles together: past 320, two sums do not fit in a block's registers.
        """
        splits = _share_heads(blocks, self.q.shape[1] // self.k.shape[1], resident)
        gradients = [x if x is not None and x.numel() else None for x in (self.grad_k, self.grad_v)]
        parts = [None if x is None else _parts_of(x, splits, self.offsets is not None) for x in gradients]
        for part_k, part_v in [(parts[0], None), (None, parts[1])] if features > 320 else [parts]:
            if part_k is not None or part_v is not None:
                yield part_k, part_v, splits
        for gradient, part in zip(gradients, parts, strict=True):
            if gradient is not None and part is not None and splits > 1:
                sum_into(sum_parts, gradient, part.as_strided((splits, gradient.numel()), (gradient.numel(), 1)))


def register(backend: KernelBackend, launch: Callable[[Backward], Tensor | None], sum_rows: SumRows) -> None:
    """`launch` returns rows whose sum is the sinks' gradient, if that is wanted."""

    @backend.implements_training_op
    def attention_backward(
        wanted: list[bool],
        grad: Tensor,
        grad_lse: Tensor | None,
        out: Tensor,
        sums: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        *flat: Any,
    ) -> tuple[Tensor | None, ...]:
        offsets, options = named_options(*flat)
        grads = [empty_heads_like(x, x.shape[3]) if flag else None for flag, x in zip(wanted, (q, k, v), strict=False)]
        if offsets is not None or q.numel() == 0:  # for the tokens that no block visits
            grads = [None if gradient is None else gradient.zero_() for gradient in grads]
        sink_parts: Tensor | None = sums.new_empty(0)
        if q.numel():
            k, v, options = with_a_key(k, v, options)
            grad = grad if suits_tma(grad) and grad.stride(3) == 1 else grad.contiguous()  # it is read many times
            inputs = (q, k, v, grad, grad_lse, out, sums, sinks, offsets, *encode_options(q, k.shape[2], **options))
            sink_parts = launch(Backward(*inputs, grads[0], grads[1], grads[2], wanted[3]))
        if sinks is None or sink_parts is None or not wanted[3]:
            return *grads, None
        return *grads, sum_into(sum_rows, sinks.new_empty(sinks.shape), sink_parts)


def _share_heads(blocks: int, group: int, resident: int) -> int:
    """Under a causal mask the longest block takes twice the mean, so the GPU needs two waves to stay full."""
    divisors = (count for count in range(1, group + 1) if group % count == 0)
    return next((count for count in divisors if 10 * blocks * count >= 19 * resident), group)


def _parts_of(gradient: Tensor, splits: int, has_gaps: bool) -> Tensor:
    """Where the blocks write: the gradient itself, or one fp32 copy of its layout per share of the heads."""
    if splits == 1:
        return gradient
    memory = (gradient.new_zeros if has_gaps else gradient.new_empty)(splits * gradient.numel(), dtype=torch.float32)
    strides = (math.prod(gradient.shape[1:]), *gradient.stride()[1:])
    return memory.as_strided((splits * gradient.shape[0], *gradient.shape[1:]), strides)
