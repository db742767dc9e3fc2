"""Narrowing a row of scores to the tokens that sampling may draw."""

import torch
from torch import Tensor

from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.backend.tracing import is_traced
from tilegym.ops._checks import INDICES, check_int, check_shape, check_tensor, checked_float

_TOP_K_TOP_P = get_op("top_k_top_p")


@built_in(
    _TOP_K_TOP_P,
    "Tensor scores, Tensor? top_k, Tensor? top_p, SymInt min_tokens_to_keep",
    lambda scores, *_, **__: scores.new_empty(scores.shape, dtype=torch.float32),
)
def top_k_top_p(
    scores: Tensor,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    *,
    min_tokens_to_keep: int = 1,
    backend: str | None = None,
) -> Tensor:
    """The scores, with -inf where transformers' `TopKLogitsWarper` and then its `TopPLogitsWarper` would put it.

    Top-k keeps the k best scores and all that tie with the last. Of those, top-p keeps a token if the better ones hold
    less than `top_p` of their probability. Where that ends among equal scores, the highest ids stay.

    It has no backward kernel.

    Args:
        scores: `[B,V]`, in any float dtype. A row that has a NaN, a +inf or nothing but -inf is returned as it is, so
            that the caller can still tell.
        top_k: an int, or one for each row as an int32 or int64 `[B]`. None, 0 or a negative element keeps all.
        top_p: a float from 0 to 1, or one for each row as a `[B]`. None, 1 or a larger element keeps all.
        min_tokens_to_keep: top-p keeps at least this many. It does not raise `top_k`: for the two warpers that
            `generate` builds, pass the first one's `top_k`.

    Returns:
        A new `[B,V]` in fp32, or in float64 if the scores are.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or a number is out of range.

    Example:
        >>> ops.top_k_top_p(torch.tensor([[2.0, 0.0, 3.0, 1.0]]), top_k=3, top_p=0.8)
        tensor([[2., -inf, 3., -inf]])
    """
    check_tensor("scores", scores)
    check_shape("scores", scores, "B", "V")
    if scores.shape[1] == 0:
        raise ValueError("scores: expected at least one token, got 0")
    check_int("min_tokens_to_keep", min_tokens_to_keep, 1)
    options = {"min_tokens_to_keep": min(min_tokens_to_keep, scores.shape[1])}
    return _TOP_K_TOP_P(backend, (scores, _checked_top_k(top_k, scores), _checked_top_p(top_p, scores)), options)


def _checked_top_k(top_k: int | Tensor | None, scores: Tensor) -> int | Tensor | None:
    if isinstance(top_k, Tensor):
        check_tensor("top_k", top_k, INDICES, beside=scores)
        check_shape("top_k", top_k, scores.shape[0])
    elif top_k is not None:
        check_int("top_k", top_k, 0)
        if not 0 < top_k < scores.shape[1]:
            return None
        if is_traced():  # a schema has no type for "number or tensor"
            return scores.new_full(scores.shape[:1], top_k, dtype=torch.int64)
    return top_k


def _checked_top_p(top_p: float | Tensor | None, scores: Tensor) -> float | Tensor | None:
    if isinstance(top_p, Tensor):
        check_tensor("top_p", top_p, beside=scores)
        check_shape("top_p", top_p, scores.shape[0])
    elif top_p is not None:
        top_p = checked_float("top_p", top_p)
        if not 0 <= top_p <= 1:
            raise ValueError(f"top_p: expected a float from 0 to 1, got {top_p}")
        if top_p == 1:
            return None
        if is_traced():
            return scores.new_full(scores.shape[:1], top_p, dtype=torch.promote_types(scores.dtype, torch.float32))
    return top_p
