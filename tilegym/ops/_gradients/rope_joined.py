"""Taking q, k and v out of the rows of one product, whose backward pass needs their gradients in such rows again.

[ q       | k | v ]    RoPE's backward pass writes the gradients of q and k into rows as wide as these.
                       So only v's, which is narrow, has to be copied.
"""

from typing import Any

import torch
from torch import Tensor

from tilegym._torch_internals import base_of, is_traced, is_transformed

_JOINED = "_tilegym_joined"  # on such rows, as a layout does not tell whose the other columns are


def split(rows: Tensor, widths: list[int]) -> tuple[Tensor, ...]:
    """q and k as views of `[B,S,width]`, and v as a copy: attention keeps it, and a view would keep all three."""
    return _parts(rows, widths) if is_traced() or is_transformed() else _Split.apply(mark(rows), widths)


def mark(rows: Tensor) -> Tensor:
    setattr(base_of(rows), _JOINED, True)
    return rows


def is_part(x: Tensor) -> bool:
    return hasattr(base_of(x), _JOINED)


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, widths: list[int]) -> tuple[Tensor, ...]:
        ctx.widths = widths
        return _parts(rows, widths)

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor, grad_v: Tensor) -> tuple[Tensor, None]:
        rows = base_of(grad_q)
        if is_part(grad_q) and rows.shape[-1] == sum(ctx.widths):
            q, k, v = rows.split(ctx.widths, -1)
            if _is_same(q, grad_q) and _is_same(k, grad_k):
                v.copy_(grad_v)
                return rows, None
        return torch.cat((grad_q, grad_k, grad_v), -1), None


def _parts(rows: Tensor, widths: list[int]) -> tuple[Tensor, ...]:
    q, k, v = rows.split(widths, -1)
    return q, k, v.contiguous()


def _is_same(a: Tensor, b: Tensor) -> bool:
    """The stride of a batch of one does not count."""
    return a.data_ptr() == b.data_ptr() and a.shape == b.shape and a.squeeze().stride() == b.squeeze().stride()
