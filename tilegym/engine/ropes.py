"""RoPE's tables for the first positions. A decoding step looks its own up in one launch, where making them takes nine."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from tilegym.engine.layers import Decoder
from tilegym.engine.mixers import Rope

POSITIONS = 16384  # later steps are long enough to make their own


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

    def prepare(self, decoder: Decoder, lowest: int, highest: int) -> bool:
        """Whether they serve these positions. Each reading of a model fills them anew, as it may have changed."""
        if lowest < 0 or highest >= POSITIONS or decoder.rope_scaling:
            return False
        if self._source() is not decoder.rotary:
            # The angles are a matrix product, and cuBLAS may round the positions of a large one.
            if torch.backends.cuda.matmul.fp32_precision == "tf32":
                return False
            self._fill(decoder)
        return True

    def at(self, positions: Tensor) -> list[Rope]:
        return [(cos, sin) for cos, sin in (table.index_select(1, positions) for table in self._tables)]

    def _fill(self, decoder: Decoder) -> None:
        device = decoder.norm.weight.device
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
            ropes = decoder.rotary(torch.arange(POSITIONS, dtype=torch.int32, device=device))
            if [(cos.shape, cos.dtype) for cos, _ in ropes] == [(x.shape[1:], x.dtype) for x in self._tables]:
                for table, rope in zip(self._tables, ropes, strict=True):
                    torch.stack(rope, out=table)
            else:
                self._tables, self.moves = list(map(torch.stack, ropes)), self.moves + bool(self._tables)
        self._source = weakref.ref(decoder.rotary)
