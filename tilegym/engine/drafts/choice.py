"""Choosing the tokens of one round, for the drafter and the model alike.

Sampling is a race: the token with the highest score plus its own random noise wins. Here both sides run that race on
the same noise. The model's winner has the model's distribution whatever was drafted, as a draft only decides whether
the next place's noise is used, and never looks at it to do so. And the closer the two distributions are, the more
often they have the same winner. So a draft is right if it equals the model's token, just as in greedy search.
"""

from collections.abc import Callable
from collections.abc import Sequence as Items
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilegym.engine.drafts.tape import Tape
from tilegym.engine.sampling import NO_WARP, Warp, choose, draw_delays

# From the tape, the lengths of some prefixes of its rows `[B,W]`, and the scores after each, `[B*W,V]`.
Processor = Callable[[Tape, Tensor, Tensor], Tensor]


class Rules(NamedTuple):
    vocabulary: int  # of the model's head
    samples: bool = False
    processors: Items[Processor] = ()
    warp: Warp = NO_WARP


class Choice:
    def __init__(self, rules: Rules, tape: Tape, width: int) -> None:
        """For the `width` places after each row's end."""
        self._rules, self._tape = rules, tape
        self._delays = draw_delays(tape.tokens, (len(tape.rows), width, rules.vocabulary)) if rules.samples else None

    def __call__(self, logits: Tensor, start: int = 0) -> tuple[Tensor, Tensor | None]:
        """The tokens `[B,W]` for the places from `start` on and, if sampled, whether each had a distribution."""
        rules, tape, stop = self._rules, self._tape, start + logits.shape[1]
        scores, delays = logits.flatten(0, 1), self._delays
        missing = rules.vocabulary - scores.shape[1]  # an assistant's head may be padded otherwise
        if missing < 0:
            scores = scores[:, :missing]
        elif missing and rules.processors:
            scores = F.pad(scores, (0, missing), value=-torch.inf)
        if rules.processors:
            scores, lengths = scores.float(), tape.lengths + tape.span(start, stop)
            for processor in rules.processors:
                scores = processor(tape, lengths, scores)
        if delays is not None:
            delays = delays[:, start:stop, : scores.shape[1]].flatten(0, 1)
        tokens, soundness = choose(scores, delays, rules.warp).view(2, *logits.shape[:2]).unbind()
        return tokens, None if delays is None else soundness
