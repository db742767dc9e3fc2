"""An embedding that shares its table with the head adds its gradient into the head's.

On its own it would fill a second table with zeros, write a few rows, and leave autograd to add the two tables.
"""

import threading
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilegym._originals import has_original_forward, home_of
from tilegym._torch_internals import is_traced, is_transformed

_PAYS_FROM = 4  # rows of the table for each token


def tied_embedding(model: Any) -> nn.Embedding | None:
    """The model's embedding, if it is a plain one that trains the table of its plain head."""
    if is_traced() or is_transformed():
        return None
    embedding: Any = getattr(getattr(model, "model", None), "embed_tokens", None)
    is_tied = _is_plain(embedding) and embedding.weight is model.lm_head.weight
    return embedding if is_tied and embedding.weight.requires_grad else None


class Tie:
    """A forward hook on that embedding, for one call of the model. It leaves in `table` what the head has to use."""

    def __init__(self, weight: Tensor) -> None:
        self.table = self._weight = weight
        self._thread = threading.get_ident()

    def __call__(self, embedding: nn.Embedding, args: tuple[Tensor, ...], rows: Tensor) -> Tensor:
        is_first = self.table is self._weight is embedding.weight and threading.get_ident() == self._thread
        if is_first and args and rows.requires_grad and 0 < _PAYS_FROM * args[0].numel() <= len(embedding.weight):
            rows, self.table = _Tied.apply(embedding.weight, args[0], rows.detach(), embedding.padding_idx)
        return rows


def _is_plain(embedding: Any) -> bool:
    if type(embedding) is not nn.Embedding or "forward" in vars(embedding) or not has_original_forward(nn.Embedding):
        return False
    has_options = embedding.max_norm is not None or embedding.scale_grad_by_freq or embedding.sparse
    return not has_options and home_of(F.embedding) == F.__name__


class _Tied(torch.autograd.Function):
    """It hands on the rows that were looked up and the table, so that their gradients meet here."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, tokens: Tensor, rows: Tensor, padding: int | None) -> tuple[Tensor, Tensor]:
        ctx.tokens, ctx.padding = tokens.flatten().clone(), padding
        return rows.detach(), table.detach()

    @staticmethod
    def backward(ctx: Any, grad_rows: Tensor, grad_table: Tensor) -> tuple[Tensor | None, ...]:
        # Equal tokens are summed in fp32, at the first of their places in the order. The others then add zeros, so
        # the order of the atomic adds does not matter.
        ordered = ctx.tokens.sort().values
        places = torch.searchsorted(ordered, ctx.tokens)
        sums = torch.ops.aten.embedding_dense_backward(
            grad_rows.reshape(len(places), -1), places, len(places), -1, False
        )
        if ctx.padding is not None:
            sums.masked_fill_((ordered == ctx.padding)[:, None], 0)
        return grad_table.index_add_(0, ordered, sums), None, None, None
