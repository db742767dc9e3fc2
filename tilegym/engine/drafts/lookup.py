"""Prompt lookup: the draft is what followed the last time that the text ended as it does now."""

import torch
import torch.nn.functional as F

from tilegym.engine.drafts.choice import Choice
from tilegym.engine.drafts.drafter import Drafter
from tilegym.engine.drafts.tape import Tape

_PLACE_BITS, _MOST_COMPARED = 30, 32  # together they fit an int64


class Lookup(Drafter):
    def __init__(self, compared: int, device: torch.device) -> None:
        """It looks at up to `compared` tokens before each place."""
        self._bits = 1 << (_PLACE_BITS + torch.arange(min(compared, _MOST_COMPARED), device=device))

    def draft(self, tape: Tape, count: int, choose: Choice) -> int:
        """Each place gets a number: a bit for each token that matches, the nearest highest, and then the place itself.

        So the longest match wins, and of those the latest. With no match the draft is just a bad one.
        """
        count, compared, last = max(count, 1), len(self._bits), tape.lengths - 1
        places = tape.span(0, tape.longest)
        endings = F.pad(tape.tokens[:, : len(places)], (compared - 1, 0), value=-1).unfold(1, compared, 1)
        own = endings.gather(1, last[:, :, None].expand(-1, 1, compared))
        ranks = ((endings == own) * self._bits).sum(2).add_(places).mul_(places < last)
        best = ranks.argmax(1, keepdim=True)
        # A match that is nearer than the draft is long repeats.
        sources = best + 1 + tape.span(0, count) % (last - best).clamp_(min=1)
        tape.write(0, tape.tokens.gather(1, sources))
        return count
