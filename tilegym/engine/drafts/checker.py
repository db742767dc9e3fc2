"""A model's sequences, for steps of which only a first part is kept."""

from collections.abc import Sequence as Items
from typing import NamedTuple

from torch import Tensor

from tilegym.engine.batch import Feed
from tilegym.engine.runner import Runner
from tilegym.engine.sequence import Sequence


class Checker(NamedTuple):
    runner: Runner
    sequences: list[Sequence]
    offsets: list[int]  # from the number of tokens before one to its position
    vocabulary: int

    def run(self, tokens: Tensor, skips: Tensor, most_skipped: int, keeps_hidden: bool = False) -> list[Tensor]:
        """As `Runner.check`. A draft may hold what the model cannot embed, such as padding that was looked up."""
        for sequence in self.sequences:
            sequence.reserve_draft(most_skipped + tokens.shape[1])
        return self.runner.check(self.feeds(), tokens.clamp(0, self.vocabulary - 1), skips, keeps_hidden)

    def feeds(self) -> list[Feed]:
        return [Feed(x, (x.length + offset,)) for x, offset in zip(self.sequences, self.offsets, strict=True)]

    def accept(self, counts: Items[int]) -> None:
        for sequence, count in zip(self.sequences, counts, strict=True):
            sequence.accept(count)
