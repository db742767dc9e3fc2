"""The limits of the router kernel that compares every pair of experts."""

from typing import Any

from torch import Tensor

from tilegym.backend.op import get_op

_TOPK_ROUTER = get_op("topk_router")
MAX_PAIRWISE_EXPERTS = 256


def pairwise_problem(logits: Tensor, *_: Any, **options: Any) -> str | None:
    if option := _TOPK_ROUTER.option_beyond(("normalize",), options):
        return f"its kernel does not take `{option}`"
    return (
        f"it takes at most {MAX_PAIRWISE_EXPERTS} experts, got {logits.shape[1]}"
        if logits.shape[1] > MAX_PAIRWISE_EXPERTS
        else None
    )
