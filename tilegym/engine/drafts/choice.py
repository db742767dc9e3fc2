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

from tilegym.engine.capture import drawing
from tilegym.engine.drafts.tape import Tape

# From the tape, the lengths of some prefixes of its rows `[B,W]`, and the scores after each, `[B*W,V]`.
Processor = Callable[[Tape, Tensor, Tensor], Tensor]


class Rules(NamedTuple):
    vocabulary: int  # of the model's head
    samples: bool = False
    processors: Items[Processor] = ()


class Choice:
    def __init__(self, rules: Rules, tape: Tape, width: int) -> None:
        """For the `width` places after each row's end."""
        self._rules, self._tape, self._noise = rules, tape, None
        if rules.samples:
            noise = tape.tokens.new_empty((len(tape.rows), width, rules.vocabulary), dtype=torch.float32)
            with drawing:
                self._noise = noise.exponential_().log_()

    def __call__(self, logits: Tensor, start: int = 0) -> tuple[Tensor, Tensor | None]:
        """The tokens `[B,W]` for the places from `start` on and, if sampled, whether each had a distribution."""
        rules, tape, stop = self._rules, self._tape, start + logits.shape[1]
        if missing := rules.vocabulary - logits.shape[2]:  # an assistant's head may be padded otherwise
            logits = F.pad(logits, (0, missing), value=-torch.inf)
        if self._noise is None and not rules.processors:
            return logits.argmax(2), None
        scores = logits.flatten(0, 1).float()
        if rules.processors:
            lengths = tape.lengths + tape.span(start, stop)
            for processor in rules.processors:
                scores = processor(tape, lengths, scores)
        scores = scores.view(logits.shape)
        if self._noise is None:
            return scores.argmax(2), None
        relative = scores - scores.amax(2, keepdim=True)  # large scores would round the noise away
        best, tokens = relative.sub_(self._noise[:, start:stop]).max(2)
        return tokens, best.isfinite()
