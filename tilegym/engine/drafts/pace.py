"""How long a draft should be.

If each guess is right with probability p, a step of width w, which has a draft of w - 1, gives 1 + p + ... + p^(w-1)
tokens. The pace follows p, and takes the width with the most tokens for its cost. It reads no clock, so a seed gives
the same text every time.
"""

from collections.abc import Iterable, Mapping

_MEMORY = 0.92  # the weight that a round still has after the next
_FIRST_RIGHT, _FIRST_WRONG = 2.0, 1.0  # what it believes before the first round
_SHORTEST_REST, _LONGEST_REST = 32, 512  # rounds
_BETWEEN = (3, 6)  # widths: an assistant's best is usually under 8, and each of its guesses is dear


def widths_up_to(widest: int) -> list[int]:
    """Few, as each has a graph of its own."""
    powers = (2**power for power in range(widest.bit_length()))
    return sorted({widest, *powers, *(width for width in _BETWEEN if width < widest)})


class Pace:
    def __init__(self, costs: Mapping[int, float]) -> None:
        """`costs` has the time of a round, by its width."""
        self._costs, self._right, self._wrong = costs, _FIRST_RIGHT, _FIRST_WRONG
        self.widths = sorted(costs)
        self._rested, self._rest = 0, _SHORTEST_REST

    @property
    def may_draft(self) -> bool:
        return self._best(1.0) > 1

    def next_width(self) -> int:
        width = self._best(self._right / (self._right + self._wrong))
        if width == 1 and self._rested >= self._rest:  # the text may have become easier
            self._rested, self._rest = 0, min(2 * self._rest, _LONGEST_REST)
            self._right, self._wrong = self._right / 4, self._wrong / 4
            return self.widths[min(1, len(self.widths) - 1)]
        return width

    def learn(self, guesses: int, rights: Iterable[int]) -> None:
        """Of a round's guesses, each row that is still growing had so many right before the first wrong one."""
        if not guesses:
            self._rested += 1
        elif rights := list(rights):
            self._right = _MEMORY * self._right + sum(rights) / len(rights)
            self._wrong = _MEMORY * self._wrong + sum(right < guesses for right in rights) / len(rights)

    def _best(self, p: float) -> int:
        return max(self.widths, key=lambda width: sum(p**place for place in range(width)) / self._costs[width])
