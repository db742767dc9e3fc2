"""From a row of scores to a token: penalising repeats, narrowing the row, and choosing."""

import torch
from torch import Tensor

from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.backend.tracing import is_traced
from tilegym.ops._checks import INDICES, check_int, check_shape, check_tensor, checked_float

_TOP_K_TOP_P = get_op("top_k_top_p")
_REPETITION_PENALTY = get_op("repetition_penalty")
_CHOOSE_TOKENS = get_op("choose_tokens")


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
    _check_scores(scores)
    check_int("min_tokens_to_keep", min_tokens_to_keep, 1)
    options = {"min_tokens_to_keep": min(min_tokens_to_keep, scores.shape[1])}
    return _TOP_K_TOP_P(backend, (scores, _checked_top_k(top_k, scores), _checked_top_p(top_p, scores)), options)


@built_in(
    _REPETITION_PENALTY,
    "Tensor scores, Tensor ids, float penalty",
    lambda scores, *_: scores.new_empty(scores.shape, dtype=torch.float32),
)
def repetition_penalty(scores: Tensor, ids: Tensor, penalty: float, *, backend: str | None = None) -> Tensor:
    """transformers' `RepetitionPenaltyLogitsProcessor`: a token that has occurred becomes less likely.

    Its score is divided by `penalty`, or multiplied if it is negative, once however often it occurs. It has no backward
    kernel.

    Args:
        scores: `[B,V]`, in any float dtype.
        ids: each row's tokens, an int32 or int64 `[B,T]`. Those outside the vocabulary, such as -1, are ignored.
        penalty: a positive number.

    Returns:
        A new `[B,V]` in fp32, or in float64 if the scores are.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or `penalty` is not positive.

    Example:
        >>> ops.repetition_penalty(torch.tensor([[2.0, -1.0, 3.0]]), torch.tensor([[0, 1, 0, -1]]), 2.0)
        tensor([[ 1., -2.,  3.]])
    """
    _check_scores(scores)
    check_tensor("ids", ids, INDICES, beside=scores)
    check_shape("ids", ids, scores.shape[0], "T")
    return _REPETITION_PENALTY(backend, (scores, ids, _checked_divisor("penalty", penalty)), {})


@built_in(
    _CHOOSE_TOKENS,
    "Tensor scores, Tensor? delays, float temperature, SymInt? top_k, float? top_p, float? min_p",
    lambda scores, *_, **__: scores.new_empty((2, scores.shape[0]), dtype=torch.int64),
)
def choose_tokens(
    scores: Tensor,
    delays: Tensor | None = None,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    backend: str | None = None,
) -> Tensor:
    """A token for each row: the best, as `argmax` finds it, or with `delays` a sample.

    Sampling is the race that `torch.multinomial` runs: the token with the highest probability for its delay wins, and
    of equals the first. The options act in the order in which they are listed, as transformers' warpers do.

    Args:
        scores: `[B,V]`, in any float dtype. They are widened to fp32.
        delays: positive numbers `[B,V]`, in any float dtype, as `exponential_()` draws them.
        temperature: a positive number that divides the scores.
        top_k: as for `top_k_top_p`, but one for all rows.
        top_p: the same.
        min_p: a float from 0 to 1. It drops the tokens whose probability is less than this share of the best one's.

    Returns:
        An int64 `[2,B]`, which one copy takes to the host: the tokens, and whether each row was a distribution, as 1 or
        0. A row that has a NaN, a +inf or nothing but -inf is none, and its token is that of `argmax`.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, a number is out of range, or an
            option is set without `delays`.

    Example:
        >>> scores, delays = torch.tensor([[2.0, 0.0, 3.0]]), torch.tensor([[0.1, 0.001, 1.0]])
        >>> ops.choose_tokens(scores)[0]
        tensor([2])
        >>> tokens, soundness = ops.choose_tokens(scores, delays, top_k=2)
        >>> tokens, soundness
        (tensor([0]), tensor([1]))
    """
    _check_scores(scores)
    if top_k is not None:
        check_int("top_k", top_k, 0)
    options = {
        "temperature": _checked_divisor("temperature", temperature),
        "top_k": top_k if top_k and top_k < scores.shape[1] else None,
        "top_p": None if top_p is None or _checked_share("top_p", top_p) == 1 else float(top_p),
        "min_p": None if min_p is None else _checked_share("min_p", min_p),
    }
    if delays is not None:
        check_tensor("delays", delays, beside=scores)
        check_shape("delays", delays, *scores.shape)
    elif temperature != 1 or top_k is not None or top_p is not None or min_p is not None:
        raise ValueError("delays: expected a tensor, as temperature, top_k, top_p and min_p are for sampling")
    return _CHOOSE_TOKENS(backend, (scores, delays), options)


def _check_scores(scores: Tensor) -> None:
    check_tensor("scores", scores)
    check_shape("scores", scores, "B", "V")
    if scores.shape[1] == 0:
        raise ValueError("scores: expected at least one token, got 0")


def _checked_divisor(name: str, value: float) -> float:
    if not (value := checked_float(name, value)) > 0:
        raise ValueError(f"{name}: expected a positive number, got {value}")
    return value


def _checked_share(name: str, value: float) -> float:
    if not 0 <= (value := checked_float(name, value)) <= 1:
        raise ValueError(f"{name}: expected a float from 0 to 1, got {value}")
    return value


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
        top_p = _checked_share("top_p", top_p)
        if top_p == 1:
            return None
        if is_traced():
            return scores.new_full(scores.shape[:1], top_p, dtype=torch.promote_types(scores.dtype, torch.float32))
    return top_p
