"""q, k and v as the rows of one product, whose backward pass needs their gradients in such rows again.

[ q       | k | v ]    RoPE's backward pass writes the gradients of q and k into rows as wide as these.
                       So only v's, which is narrow, has to be copied.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilegym._torch_internals import base_of, is_traced, is_transformed

_JOINED = "_tilegym_joined"  # on such rows, as a layout does not tell whose the other columns are


def project(x: Tensor, weight: Tensor, bias: Tensor | None, widths: list[int]) -> tuple[Tensor, ...]:
    """q and k as views of `[B,S,width]`, and v as a copy: attention keeps it, and a view would keep all three."""
    if is_traced() or is_transformed():
        return _parts(F.linear(x, weight, bias), widths)
    return _Split.apply(mark(F.linear(x, weight, None if bias is None else bias.detach())), bias, widths)


def mark(rows: Tensor) -> Tensor:
    setattr(base_of(rows), _JOINED, True)
    return rows


def is_part(x: Tensor) -> bool:
    return hasattr(base_of(x), _JOINED)


class _Split(torch.autograd.Function):
    """It also finds the gradient of the bias that the rows have had added."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, bias: Tensor | None, widths: list[int]) -> tuple[Tensor, ...]:
        return _parts(rows, widths)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        rows = _join(*grads)
        return rows, _sum_of(rows.flatten(0, -2)) if ctx.needs_input_grad[1] else None, None


def _join(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    rows, widths = base_of(q), [part.shape[-1] for part in (q, k, v)]
    if is_part(q) and rows.shape[-1] == sum(widths):
        places = rows.split(widths, -1)
        if _is_same(places[0], q) and _is_same(places[1], k):
            places[2].copy_(v)
            return rows
    return torch.cat((q, k, v), -1)


def _sum_of(rows: Tensor) -> Tensor:
    """As a thin product, which reads them at the memory's speed. TF32 would round fp32 rows."""
    return (rows.new_ones(1, len(rows)) @ rows)[0] if rows.itemsize == 2 else rows.sum(0)


def _parts(rows: Tensor, widths: list[int]) -> tuple[Tensor, ...]:
    q, k, v = rows.split(widths, -1)
    return q, k, v.contiguous()


def _is_same(a: Tensor, b: Tensor) -> bool:
    """The stride of a batch of one does not count."""
    return a.data_ptr() == b.data_ptr() and a.shape == b.shape and a.squeeze().stride() == b.squeeze().stride()
