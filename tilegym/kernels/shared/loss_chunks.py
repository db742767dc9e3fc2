"""The driver of the ops that never hold all the logits: it makes a chunk of them, and passes their gradient back.

An op brings a function that launches its row kernel on a chunk, and writes the gradient over the first head's logits.
So each head needs one buffer. The products are PyTorch's.

    by_tokens   [ chunk ]      A row is whole, so its softmax can be summed. The head's gradient is a sum of chunks.
                [_______]
    by_classes  [ c |   ]      The softmax's sums must be known. Only x's gradient is a sum of chunks, and it is small.
                [_h_|___]
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilegym._layout import empty_if
from tilegym.kernels.shared.operands import cdiv
from tilegym.kernels.shared.rms_norm import SumRows, sum_into

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


class Head(NamedTuple):
    """Its logits are `x @ weight.T + bias`."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None = None


def by_tokens(
    heads: Sequence[Head], chunk: int, wanted: Sequence[bool], on_logits: Callable[..., None], sum_rows: SumRows
) -> Gradients:
    """Calls `on_logits(tokens, *logits)` for each slice of `chunk` tokens. Returns the first head's gradients."""
    x, weight, _ = heads[0]
    tokens, classes = x.shape[0], weight.shape[0]
    grad_x, grad_weight, grad_bias = map(empty_if, wanted, heads[0])
    bias_parts = None if grad_bias is None else x.new_empty((cdiv(tokens, chunk), classes), dtype=torch.float32)
    buffers = [_logits_buffer(x, min(chunk, tokens), classes) for _ in heads]
    for index, start in enumerate(range(0, tokens, chunk)):
        own = slice(start, start + chunk)
        logits, *others = (_project(h.x[own], h.weight, h.bias, out) for h, out in zip(heads, buffers, strict=True))
        on_logits(own, logits, *others)
        if grad_x is not None:
            torch.mm(logits, weight, out=grad_x[own])
        if grad_weight is not None:
            grad_weight.addmm_(logits.T, x[own], beta=min(index, 1))
        if bias_parts is not None:
            sum_into(sum_rows, bias_parts[index], logits)
    if grad_weight is not None and tokens == 0:
        grad_weight.zero_()
    if grad_bias is not None and bias_parts is not None:
        sum_into(sum_rows, grad_bias, bias_parts)
    return grad_x, grad_weight, grad_bias


def by_classes(
    heads: Sequence[Head],
    chunk: int,
    wanted: Sequence[bool],
    on_logits: Callable[..., None],
    sum_rows: SumRows,
    add_product: Callable[[Tensor, Tensor, Tensor], None],
) -> Gradients:
    """The same with `on_logits(first_class, *logits)`, for parts of the vocabulary as large as those chunks.

    Each row of the weight's gradient comes from one product, and so is summed in fp32 and rounded once.
    """
    x, weight, bias = heads[0]
    tokens, classes = x.shape[0], weight.shape[0]
    grad_weight, grad_bias = empty_if(wanted[1], weight), empty_if(wanted[2], bias)
    grad_x = x.new_zeros(x.shape, dtype=torch.float32) if wanted[0] else None
    width = 16 * cdiv(classes * min(chunk, tokens) // max(tokens, 1) or 1, 16)
    buffers = [_logits_buffer(x, tokens, width) for _ in heads]
    for start in range(0, classes, width):
        own = slice(start, start + width)
        logits, *others = (
            _project(h.x, h.weight[own], None if h.bias is None else h.bias[own], out)
            for h, out in zip(heads, buffers, strict=True)
        )
        on_logits(start, logits, *others)
        if grad_x is not None:
            add_product(grad_x, logits, weight[own])
        if grad_weight is not None:
            torch.mm(logits.T, x, out=grad_weight[own])
        if grad_bias is not None:
            sum_into(sum_rows, grad_bias[own], logits)
    del buffers, logits, others  # or the cast below would add to the peak
    return None if grad_x is None else grad_x.to(x.dtype), grad_weight, grad_bias


def add_after_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    total += a @ b


def add_within_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """cuBLAS can add a 16-bit product to an fp32 `total` as it ends, which saves a pass over both."""
    if total.is_cuda and torch.version.hip is None and a.dtype != total.dtype and total.numel():
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        add_after_product(total, a, b)


def _logits_buffer(x: Tensor, rows: int, columns: int) -> Tensor:
    return x.new_empty(rows * _padded(columns))


def _padded(columns: int) -> int:
    """Rows start on 16-byte boundaries whatever the vocabulary, which cuBLAS's fast kernels need."""
    return 8 * cdiv(columns, 8)


def _project(x: Tensor, weight: Tensor, bias: Tensor | None, buffer: Tensor) -> Tensor:
    """A narrower chunk has no wider gaps, with which PyTorch would add the bias in another way."""
    out = buffer.as_strided((x.shape[0], weight.shape[0]), (_padded(weight.shape[0]), 1))
    return torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)
