import math

import torch
from torch import Tensor

from tilegym.kernels.pytorch.common import reference, widened, without_autocast


@reference
def top_k_top_p(
    scores: Tensor, top_k: int | Tensor | None, top_p: float | Tensor | None, *, min_tokens_to_keep: int
) -> Tensor:
    """With one `top_k` for all rows, only the k best scores are sorted."""
    scores, vocabulary = widened(scores).contiguous(), scores.shape[1]
    if scores.shape[0] == 0 or (top_k is None and top_p is None):
        return scores.clone()
    values = scores.detach()
    best = values.sort(descending=True).values if top_k is None or isinstance(top_k, Tensor) else values.topk(top_k)[0]
    is_sound = values.amax(1, keepdim=True).isfinite()  # not `best`: on a GPU, a NaN with its sign bit set sorts last
    if isinstance(top_k, Tensor):
        kth = best.gather(1, torch.where(top_k > 0, top_k.long().clamp(max=vocabulary), vocabulary)[:, None] - 1)
    else:
        kth = best[:, -1:]
    if top_p is None:
        return scores.masked_fill(values < kth.where(is_sound, -torch.inf), -torch.inf)

    with without_autocast(scores):
        survivors = (values >= kth).sum(1, keepdim=True)
        kept = _nucleus_size(best, kth, survivors, top_p).clamp(min=min_tokens_to_keep).minimum(survivors)
    lowest = best.gather(1, kept.clamp(1, best.shape[1]) - 1).where(is_sound, torch.nan)  # nothing is below NaN
    places_at_lowest = kept - (best > lowest).sum(1, keepdim=True)
    ties = values == lowest
    counts = ties.flatten().cumsum(0).view(ties.shape)  # much faster than a scan per row
    return scores.masked_fill((values < lowest) | (ties & (counts <= counts[:, -1:] - places_at_lowest)), -torch.inf)


def _nucleus_size(best: Tensor, kth: Tensor, survivors: Tensor, top_p: float | Tensor) -> Tensor:
    """How many tokens have less than `top_p` before them. Some of those that tie with `kth` may lie past `best`."""
    is_above = best > kth
    above = is_above.sum(1, keepdim=True)
    weights, tie_weight = (best - best[:, :1]).exp().where(is_above, 0), (kth - best[:, :1]).exp()
    sums = weights.cumsum(1)
    share = top_p[:, None].to(sums.dtype) if isinstance(top_p, Tensor) else top_p
    nucleus = share * (sums[:, -1:] + (survivors - above) * tie_weight)
    tied = ((nucleus - sums[:, -1:]) / tie_weight).nan_to_num().ceil().clamp(min=0).minimum(survivors)
    size = ((sums < nucleus).sum(1, keepdim=True) + 1).minimum(above) + tied.long()
    return size.where(share < 1, survivors) if isinstance(share, Tensor) else size


@reference
def repetition_penalty(scores: Tensor, ids: Tensor, penalty: float) -> Tensor:
    scores, vocabulary = widened(scores).contiguous(), scores.shape[1]
    places = ids.long().where((ids >= 0) & (ids < vocabulary), vocabulary)
    is_seen = scores.new_zeros((len(scores), vocabulary + 1), dtype=torch.bool).scatter_(1, places, True)[:, :-1]
    return torch.where(is_seen, torch.where(scores < 0, scores * penalty, scores / penalty), scores).contiguous()


@reference
def choose_tokens(
    scores: Tensor,
    delays: Tensor | None,
    *,
    temperature: float,
    top_k: int | None,
    top_p: float | None,
    min_p: float | None,
) -> Tensor:
    scores = widened(scores.detach())
    scores = scores if temperature == 1 else scores / temperature
    peaks, tokens = scores.max(1, keepdim=True)
    is_sound = peaks.isfinite()
    if delays is not None:
        if top_k is not None or top_p is not None:
            scores = top_k_top_p(scores, top_k, top_p, min_tokens_to_keep=1)
        relative = scores - peaks  # large scores would round the delays away
        if min_p:
            relative = relative.masked_fill(relative < math.log(min_p), -torch.inf)
        tokens = (relative - widened(delays.detach()).log()).argmax(1, keepdim=True).where(is_sound, tokens)
    return torch.stack((tokens[:, 0], is_sound[:, 0].long()))
