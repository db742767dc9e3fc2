"""What the mixers remember of one sequence, behind three verbs: `reserve`, `commit` and `rollback`.

For a draft, of which only a part may be right, the first two are `reserve_draft` and `accept`.
"""

from collections.abc import Hashable
from collections.abc import Sequence as Items

from tilegym.engine.pages import Pages
from tilegym.engine.slots import Slot


class Sequence:
    def __init__(self, pages: list[Pages], slots: list[Slot]) -> None:
        """`slots` has one entry if the model has recurrent layers."""
        self.pages, self.slots = pages, slots
        self._states: list[Pages | Slot] = [*pages, *slots]
        self.length = 0  # committed tokens
        self.reserved = 0  # those of a step that is under way
        self.adapter: int | None = None  # its choice, where sequences have adapters of their own

    def reserve(self, count: int, is_undoable: bool = False) -> None:
        """Room for a step's new tokens. Unless it `is_undoable`, that step may overwrite a recurrent state."""
        try:
            for state in self._states:
                state.reserve(self.length, count, is_undoable)
        except BaseException:
            self.rollback()
            raise
        self.reserved = count

    def commit(self) -> None:
        self.length, self.reserved = self.length + self.reserved, 0
        for state in self._states:
            state.commit(self.length)

    def reserve_draft(self, count: int) -> None:
        """Room for at least `count` tokens past the committed ones, of which any first part may be accepted."""
        try:
            for pages in self.pages:
                pages.reserve(self.length, count, True)
            for slot in self.slots:
                slot.reserve_trail(count)
        except BaseException:
            self.rollback()
            raise
        self.reserved = max(self.reserved, count)

    def accept(self, count: int) -> None:
        """Commit a draft's first tokens. The rest of its room stays, as a later step may be using it already."""
        if not 0 <= count <= self.reserved:
            raise ValueError(f"count: cannot accept {count} of {self.reserved} reserved tokens")
        self.length, self.reserved = self.length + count, self.reserved - count
        for pages in self.pages:
            pages.commit(self.length)
        for slot in self.slots:
            slot.accept(count)

    def rollback(self) -> None:
        self.reserved = 0
        for state in self._states:
            state.rollback(self.length)

    def start_at(self, length: int, names: Items[Hashable] = ()) -> None:
        """For an empty sequence: take over a cached prefix by its pages' names, or get room for another cache's."""
        self.length = length
        for state in self._states:
            state.start_at(length, names)

    def fork(self) -> "Sequence":
        fork = Sequence([pages.fork() for pages in self.pages], [slot.fork() for slot in self.slots])
        fork.length, fork.adapter = self.length, self.adapter
        return fork

    def release(self) -> None:
        self.length = self.reserved = 0
        for state in self._states:
            state.release()
