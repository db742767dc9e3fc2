"""The ids of all rows, which gain a column with each step."""

import torch
import torch.nn.functional as F
from torch import Tensor

_FEWEST = 512  # columns


class Columns:
    def __init__(self, ids: Tensor, are_shown: bool) -> None:
        """`ids` is a view of the first columns of a wider tensor.

        If they `are_shown`, each step's are dense and share no memory with another's. Only for one row is a view dense.
        """
        self._are_shown = are_shown
        self._room = None if are_shown and len(ids) > 1 else _padded(ids)
        self.ids = ids if self._room is None else self._room[:, : ids.shape[1]]

    def padded(self) -> Tensor:
        """Filled up with -1 to a width that seldom changes, so that an op on it gets a plan."""
        return _padded(self.ids) if self._room is None else self._room

    def append(self, tokens: Tensor) -> None:
        if self._room is None:
            self.ids = torch.cat((self.ids, tokens[:, None]), 1)
            return
        if (length := self.ids.shape[1]) == self._room.shape[1]:
            self._room = _padded(self.ids)
        if self._are_shown:
            self._room = torch.cat((self.ids, tokens[:, None], self._room[:, length + 1 :]), 1)
        else:
            self._room.select(1, length).copy_(tokens)
        self.ids = self._room.narrow(1, 0, length + 1)


def _padded(ids: Tensor) -> Tensor:
    length = ids.shape[1]
    return F.pad(ids.long(), (0, max(2 ** length.bit_length(), _FEWEST) - length), value=-1)
