"""The states of recurrent layers. A sequence has one slot, whatever its length.

A step reads the slot `source` and writes the slot `target`. They are the same slot, unless a fork shares the source or
the step may be rolled back. A step that checks a draft leaves a *trail*, the state after each of its tokens, and any of
those can become the source.
"""

from tilegym.engine.pool import Pool

NO_SLOT = -1  # which reads as zeros, and is never written


class SlotPool(Pool):
    def blocks_for(self, length: int) -> int:
        return 1


class Slot:
    def __init__(self, pool: SlotPool) -> None:
        self.pool, self.source, self.target = pool, NO_SLOT, NO_SLOT
        self.trail: list[int] = []
        self.length = 0  # tokens in the source

    def holding(self, length: int) -> int:
        """The slot with the state after so many tokens, even if the `commit` or `accept` of them was interrupted.

        For that, both set the source first, then the length, and only then let go of the target or the trail.
        """
        if length == self.length:
            return self.source
        return self.trail[length - self.length - 1] if self.trail else self.target

    def reserve(self, length: int, count: int, is_undoable: bool) -> None:
        is_own = self.source != NO_SLOT and self.pool.users[self.source] == 1
        self.target = self.source if is_own and not is_undoable else self.pool.take()

    def commit(self, length: int) -> None:
        self.source, self.length, self.target = self.target, length, self.source
        self.rollback(length)

    def reserve_trail(self, count: int) -> None:
        while len(self.trail) < count:
            self.trail.append(self.pool.take())

    def accept(self, count: int) -> None:
        *passed, self.source, self.length = self.source, *self.trail[:count], self.length + count
        self.pool.give_back(slot for slot in passed if slot != NO_SLOT)
        del self.trail[:count]

    def rollback(self, length: int) -> None:
        if self.trail:
            self.pool.give_back(self.trail)
            self.trail = []
        if self.target not in (NO_SLOT, self.source):
            self.pool.give_back((self.target,))
        self.target = NO_SLOT

    def start_at(self, length: int, names: object = ()) -> None:
        """A state has no prefix to find by `names`, so the caller fills it."""
        self.source, self.length = self.pool.take() if length else NO_SLOT, length

    def fork(self) -> "Slot":
        fork = Slot(self.pool)
        fork.source, fork.length = self.source, self.length
        self.pool.share([self.source] * (self.source != NO_SLOT))
        return fork

    def release(self) -> None:
        self.rollback(0)
        self.pool.give_back([self.source] * (self.source != NO_SLOT))
        self.source, self.length = NO_SLOT, 0
