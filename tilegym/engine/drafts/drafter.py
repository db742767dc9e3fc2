"""What guesses the next tokens."""

from collections.abc import Sequence as Items
from typing import Protocol

from tilegym.engine.drafts.choice import Choice
from tilegym.engine.drafts.tape import Tape


class Drafter(Protocol):
    @property
    def needs_the_text(self) -> bool:
        """Whether the host has to know every token before the next draft."""

    def draft(self, tape: Tape, count: int, choose: Choice) -> int:
        """Write `count` tokens after each row's end, and return how many it wrote.

        Asked for none, it may still write one. The step does not check that, but shows whether it was right.
        """

    def accept(self, counts: Items[int]) -> None:
        """How many tokens each row gained in the oldest round with a draft that it has not heard of."""
