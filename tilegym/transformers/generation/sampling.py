"""The two places where transformers' sampling is slow: top-p sorts the whole vocabulary, and a draw normalises it.

Each has a quicker equal here. All other processors are transformers' own.
"""

import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from transformers.generation import TopKLogitsWarper, TopPLogitsWarper

from tilegym.transformers.generation.graphs import drawing


def sped_up(processors: Iterable[Any]) -> list[Any]:
    result: list[Any] = []
    for processor in processors:
        if result and _masks(result[-1], TopKLogitsWarper) and _masks(processor, TopPLogitsWarper):
            result[-1] = TopKThenTopP(result[-1].top_k, processor.top_p, processor.min_tokens_to_keep)
        else:
            result.append(processor)
    return result


def draw(scores: Tensor) -> tuple[Tensor, Tensor]:
    """A token per row, and whether the row was a distribution at all.

    It is the race that `torch.multinomial` runs, on the same random numbers, but between logarithms.
    """
    with drawing:
        delays = scores.new_empty(scores.shape).exponential_()
    relative = scores - scores.amax(-1, keepdim=True)  # large scores would round the delays away
    best, tokens = (relative - delays.log_()).max(-1)
    return tokens, best.isfinite()


class TopKThenTopP:
    """Top-p needs only the k best scores, and how many more tie with the last: top-k keeps those too.

    16-bit logits often tie. Where the nucleus ends among equals, the highest ids stay, as in transformers on a GPU.
    """

    def __init__(self, top_k: int, top_p: float, at_least: int) -> None:
        self.top_k, self.top_p, self.at_least = top_k, top_p, at_least

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        k = min(self.top_k, scores.shape[1])
        best = scores.topk(k).values
        survivors = (scores >= best[:, -1:]).sum(1, keepdim=True)
        weights = (best - best[:, :1]).exp()
        sums, last = weights.cumsum(1), weights[:, -1:]
        nucleus = self.top_p * (sums[:, -1:] + (survivors - k) * last)
        # A token is kept if those before it do not fill the nucleus.
        tied_kept = ((nucleus - sums[:, -1:]) / last).ceil().clamp(min=0).nan_to_num()
        kept = (sums[:, :-1] < nucleus).sum(1, keepdim=True) + 1 + tied_kept.long()
        kept = kept.clamp(min=self.at_least)

        lowest = best.gather(1, kept.clamp(max=k) - 1)
        places_at_lowest = kept - (best > lowest).sum(1, keepdim=True)
        ties = scores == lowest
        counts = ties.flatten().cumsum(0).view(ties.shape)  # much faster than a scan per row
        is_left_out = ties & (counts <= counts[:, -1:] - places_at_lowest)
        return scores.masked_fill((scores < lowest) | is_left_out, -math.inf)


def _masks(processor: Any, kind: Any) -> bool:
    return type(processor) is kind and processor.filter_value == -math.inf
