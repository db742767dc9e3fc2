"""The router of a mixture-of-experts layer."""

import torch
from torch import Tensor

from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.ops._checks import check_choice, check_flag, check_int, check_shape, check_tensor, checked_float

_TOPK_ROUTER = get_op("topk_router")
_SCORINGS = ("softmax", "sigmoid")


@built_in(
    _TOPK_ROUTER,
    "Tensor logits, SymInt top_k, bool normalize, str scoring, Tensor? bias, float scale, float eps, "
    "int groups, int top_groups, int group_top_k",
    lambda logits, top_k, **_: tuple(
        logits.new_empty((logits.shape[0], top_k), dtype=dtype) for dtype in (logits.dtype, torch.int64)
    ),
)
def topk_router(
    logits: Tensor,
    top_k: int,
    *,
    normalize: bool = False,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    scale: float = 1.0,
    eps: float = 0.0,
    groups: int = 1,
    top_groups: int = 1,
    group_top_k: int = 1,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Choose each token's experts: those with the largest scores, best first.

    Of equals the lower id comes first, and NaN counts as the largest. It has no backward kernel.

    Args:
        logits: `[T,E]`, in any float dtype.
        top_k: how many experts a token gets.
        normalize: divide a token's weights by their sum plus `eps`.
        scoring: "softmax" or "sigmoid", which makes the scores from the logits.
        bias: `[E]`, added to the scores for the choice. It is no part of the weights.
        scale: multiplies the weights last.
        groups: the experts form this many equal runs, and only those in the best `top_groups` can be chosen. A group
            counts by the sum of its best `group_top_k` scores, bias included.

    Returns:
        `fused_moe`'s `topk_weights`, in the logits' dtype, and its `topk_ids`, in int64. Both are `[T,top_k]`.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or a count does not fit the
            experts.

    Example:
        >>> ops.topk_router(torch.tensor([[0.0, 2.0, 1.0, 2.0]]), 2, normalize=True)
        (tensor([[0.5000, 0.5000]]), tensor([[1, 3]]))
    """
    check_tensor("logits", logits)
    check_shape("logits", logits, "T", "E")
    experts = logits.shape[1]
    check_int("groups", groups, 1)
    if experts % groups:
        raise ValueError(f"groups: expected a number that divides the {experts} experts, got {groups}")
    check_int("top_groups", top_groups, 1, groups)
    check_int("top_k", top_k, 1, experts // groups * top_groups)
    check_int("group_top_k", group_top_k, 1, experts // groups)
    check_flag("normalize", normalize)
    check_choice("scoring", scoring, _SCORINGS)
    if bias is not None:
        check_tensor("bias", bias, beside=logits)
        check_shape("bias", bias, experts)
    options = {"normalize": normalize, "scoring": scoring, "bias": bias, "scale": checked_float("scale", scale)}
    options |= {"eps": checked_float("eps", eps, 0.0), "groups": groups, "top_groups": top_groups}
    return _TOPK_ROUTER(backend, (logits, top_k), options | {"group_top_k": group_top_k})
