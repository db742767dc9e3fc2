import torch
from torch import Tensor

from tilegym.kernels.pytorch.common import reference, widened


@reference
def topk_router(
    logits: Tensor,
    top_k: int,
    *,
    normalize: bool,
    scoring: str,
    bias: Tensor | None,
    scale: float,
    eps: float,
    groups: int,
    top_groups: int,
    group_top_k: int,
) -> tuple[Tensor, Tensor]:
    scores = widened(logits).softmax(1) if scoring == "softmax" else widened(logits).sigmoid()
    biased = scores if bias is None else scores + bias.to(scores.dtype)
    keys = logits if bias is None else biased  # the logits have the scores' order, without the ties of their rounding
    if top_groups == groups:
        ids = _best(keys, top_k)
    else:
        size = logits.shape[1] // groups
        merits = biased.unflatten(1, (groups, size)).topk(group_top_k).values.sum(2)
        firsts = _best(merits, top_groups).sort().values * size
        eligible = (firsts[:, :, None] + torch.arange(size, device=logits.device)).flatten(1)
        ids = eligible.gather(1, _best(keys.gather(1, eligible), top_k))
    weights = scores.gather(1, ids)
    if normalize:
        weights = weights / (weights.sum(1, keepdim=True) + eps)
    return (weights * scale).to(logits.dtype), ids


def _best(keys: Tensor, count: int) -> Tensor:
    """`topk` would leave the order of equals open."""
    keys = keys.masked_fill(keys.isnan(), torch.nan)  # on a GPU, a NaN with its sign bit set would sort last
    return keys.argsort(dim=1, descending=True, stable=True)[:, :count].contiguous()
