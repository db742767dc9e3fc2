"""What guesses the next tokens."""

from collections.abc import Sequence as Items

from torch import Tensor

from tilegym.engine.drafts.choice import Choice
from tilegym.engine.drafts.tape import Tape


class Drafter:
    needs_the_text = False  # whether the host has to know every token before the next draft
    reads_hidden = False  # whether it is to `follow` the model

    def draft(self, tape: Tape, count: int, choose: Choice) -> int:
        """Write up to `count` tokens after each row's end, and return how many it wrote.

        Asked for none, it may still write one. The step does not check that, but shows whether it was right.
        """
        raise NotImplementedError

    def follow(self, hidden: Tensor, counts: Tensor) -> None:
        """What the model's head read in a check, `[B,W,hidden]`, and how many of those places were accepted."""

    def accept(self, counts: Items[int]) -> None:
        """How many tokens each row gained in the oldest round with a draft that it has not heard of."""
