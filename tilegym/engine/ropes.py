"""RoPE's tables for the first positions. A decoding step looks its rows up, where making them takes nine launches."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from tilegym.engine.layers import Decoder
from tilegym.engine.mixers import Rope

POSITIONS = 16384  # later steps are long enough to make their own
PIECE = 2048  # positions that are filled at once, which bounds the memory that it takes


class RopeTables:
    def __init__(self) -> None:
        self.moves = 0  # how often the tensors have moved
        self.clear()

    @property
    def nbytes(self) -> int:
        return sum(table.nbytes for table in self._tables)

    def clear(self) -> None:
        self._tables: list[Tensor] = []  # each `[2,POSITIONS,width]`
        self._source: Callable[[], object] = lambda: None
        self._filled = 0

    def prepare(self, decoder: Decoder, lowest: int, highest: int) -> bool:
        """Whether they serve these positions. Each reading of a model fills them anew, as it may have changed."""
        if lowest < 0 or highest >= POSITIONS or decoder.rope_scaling:
            return False
        if self._source() is not decoder.rotary:
            # The angles are a matrix product, and cuBLAS may round the positions of a large one.
            if torch.backends.cuda.matmul.fp32_precision == "tf32":
                return False
            self._source, self._filled = weakref.ref(decoder.rotary), 0
        while self._filled <= highest:
            self._fill(decoder)
        return True

    def at(self, positions: Tensor) -> list[Rope]:
        return [(cos, sin) for cos, sin in (table.index_select(1, positions) for table in self._tables)]

    def _fill(self, decoder: Decoder) -> None:
        device, start, stop = decoder.norm.weight.device, self._filled, min(self._filled + PIECE, POSITIONS)
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
            pieces = list(map(torch.stack, decoder.rotary(torch.arange(start, stop, dtype=torch.int32, device=device))))
            if [(x.shape[2:], x.dtype) for x in pieces] != [(x.shape[2:], x.dtype) for x in self._tables]:
                self.moves += bool(self._tables)
                self._tables = [x.new_empty((2, POSITIONS, *x.shape[2:])) for x in pieces]
            for table, piece in zip(self._tables, pieces, strict=True):
                table[:, start:stop] = piece
        self._filled = stop
