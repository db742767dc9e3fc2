"""Filling the compile caches, by having a stand-in for a model answer every kind of request."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tilegym._files import BadInput
from tilegym.engine.sampling import Warp, choose, penalize
from tilegym.transformers import patch, report
from tilegym.transformers.generation.columns import Columns
from tilegym.transformers.generation.request import CACHE
from tilegym.transformers.generation.sampling import truncate
from tilegym.transformers.support import weightless_model

Requests = tuple[int, int]  # a batch size and a prompt length

_NEXT_TURNS = (1, 8, 100)  # tokens that a conversation adds to its cache


def hollow_model(config: Any, dtype: torch.dtype, device: str) -> Any:
    """Patched, with every layer of the real one. All its weights are one buffer of zeros, so it loads at once."""
    model = weightless_model(config, dtype=dtype)
    zeros = torch.zeros(max(weight.numel() for weight in model.parameters()), dtype=dtype, device=device)
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(zeros[: weight.numel()].view(weight.shape)))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.ones_like(buffer, device=device))
    return patch(model)


def requests(batches: Sequence[int], longest: int) -> list[Requests]:
    """Kernels change only at powers of two of the tokens in a batch, or at a model's own thresholds in between."""
    return [(batch, length) for batch in dict.fromkeys(batches) for length in sorted(set(_lengths(batch, longest)))]


def answer(model: Any, batch: int, length: int) -> None:
    """Without padding and with it; then the next turns, and sampling."""
    for padding in (0, 1) if batch > 1 and length > 1 else (0,):
        ids = torch.ones((batch, length), dtype=torch.int64, device=model.device)
        mask, cache = torch.ones_like(ids), None
        mask[1:, :padding] = 0
        for added in (0, *_NEXT_TURNS):
            ids, mask = (nn.functional.pad(x, (0, added - bool(added)), value=1) for x in (ids, mask))
            output = model.generate(
                ids,
                attention_mask=mask,
                max_new_tokens=2,
                do_sample=False,
                eos_token_id=None,
                pad_token_id=0,
                return_dict_in_generate=True,
                **{CACHE: cache},
            )
            ids, mask, cache = output.sequences, nn.functional.pad(mask, (0, 2), value=1), output[CACHE]
    _sample(torch.zeros((batch, model.lm_head.out_features), dtype=model.dtype, device=model.device))
    if notes := report(model)["fast_generate"].notes:
        raise BadInput(f"only the fast generate can be compiled ahead, and for this model {notes[0]}")


def _sample(logits: Tensor) -> None:
    """From the logits themselves, and from the scores that a processor returns."""
    scores = penalize(logits, Columns(logits.new_ones((len(logits), 1), dtype=torch.int64), False).padded(), 1.1)
    delays = torch.ones_like(scores)
    for given in (logits, scores):
        choose(given)
        choose(given, delays)
    for top_k, top_p in ((50, None), (50, 0.9), (None, 0.9)):
        truncate(scores, top_k, top_p)
        for given in (logits, scores):
            choose(given, delays, Warp(1.0, top_k, top_p))


def _lengths(batch: int, longest: int) -> Iterator[int]:
    yield longest
    for power in range((batch * longest).bit_length()):
        for tokens in (2**power, 3 * 2**power // 2):
            yield from (length for length in (tokens // batch, tokens // batch + 1) if 1 <= length <= longest)
        yield from (length for length in (2**power, 2**power + 1) if length <= longest)
