"""The rows' tokens, on the device. Each row grows by its own count, which the host learns a round later.

tokens   a b c d e | f g | h i j . .
         `rows`      `unseen`  a draft, and junk
                         ^ `lengths`
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_SPARE = 256  # columns


class Tape:
    def __init__(self, ids: Tensor) -> None:
        self.rows: list[list[int]] = ids.tolist()  # what the host knows
        self.tokens = ids.to(torch.int64, copy=True)
        self.unseen = self.tokens.new_zeros((len(ids), 1))
        self.lengths = self.unseen + ids.shape[1]
        self.most_unseen = 0  # the host's bound on `unseen`
        self._steps = self.tokens.new_empty(0)

    @property
    def longest(self) -> int:
        """No row is longer."""
        return max(map(len, self.rows)) + self.most_unseen

    def make_room(self, count: int) -> None:
        if (missing := self.longest + count - self.tokens.shape[1]) > 0:
            self.tokens = F.pad(self.tokens, (0, missing + _SPARE + -(self.longest + count) % _SPARE))
            self._steps = torch.arange(-2, self.tokens.shape[1], device=self.tokens.device)

    def span(self, start: int, stop: int) -> Tensor:
        """An `arange` from -2 or later, with no launch."""
        return self._steps[start + 2 : stop + 2]

    def read(self, start: int, stop: int) -> Tensor:
        """These count from each row's end: -1 is its last token, and 0 the first of its draft."""
        return self.tokens.gather(1, self.lengths + self.span(start, stop))

    def write(self, start: int, tokens: Tensor) -> None:
        self.tokens.scatter_(1, self.lengths + self.span(start, start + tokens.shape[1]), tokens)

    def advance(self, counts: Tensor, most: int) -> None:
        """Each row takes in the first of the tokens after its end. `counts` is `[B,1]`."""
        self.lengths, self.unseen, self.most_unseen = self.lengths + counts, counts, most

    def catch_up(self) -> None:
        """`rows` now has every token."""
        self.unseen, self.most_unseen = torch.zeros_like(self.unseen), 0

    def extend(self, ids: Tensor) -> None:
        """The same number of tokens for each row, which the host has chosen."""
        self.make_room(ids.shape[1])
        self.write(0, ids)
        self.lengths = self.lengths + ids.shape[1]
        for row, tokens in zip(self.rows, ids.tolist(), strict=True):
            row += tokens
