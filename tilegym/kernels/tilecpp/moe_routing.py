"""The launchers of `moe_routing.cu`."""

import torch
from torch import Tensor

from tilegym.configs.cutile import RowTile
from tilegym.configs.cutile import moe as configs
from tilegym.kernels.shared import moe as shared
from tilegym.kernels.shared.operands import cdiv
from tilegym.kernels.tilecpp.launch import Kernel, get_kernel
from tilegym.kernels.tilecpp.operands import for_tma, strides_of

_STAGES = ("moe_rank", "moe_place", "moe_spread", "moe_collect")


class Routing(shared.Routing):
    """For the forward pass alone, so it leaves `starts` unfilled."""

    def __init__(self, topk_ids: Tensor, experts: int, rows: int, tile_rows: int) -> None:
        super().__init__(topk_ids, experts, rows, tile_rows)
        ids, assignments = self.ids.contiguous(), topk_ids.numel()
        ranker, placer, self._mover = configs.moe_routing(assignments, experts)
        _kernel("moe_rank", ranker, ID=ids.dtype)(experts, ids, self.slots, self.counts, assignments)
        place = _kernel("moe_place", placer, ID=ids.dtype, TILE_M=tile_rows)
        tables = (self.counts, self.slots, self.used_tiles, self.tile_experts)
        place(cdiv(assignments, placer.rows), ids, *tables, assignments, experts)

    def spread(self, x: Tensor) -> Tensor:
        x, rows = for_tma(x), x.new_empty((self.rows, x.shape[1]))
        kernel = _kernel("moe_spread", self._mover, x.dtype, TOP_K=self.top_k)
        kernel(self._moves(x), x, self.slots, rows, x.shape[1], *strides_of(x))
        return rows

    def collect(self, rows: Tensor, topk_weights: Tensor | None) -> Tensor:
        assert topk_weights is not None  # only a backward pass has none
        out = rows.new_empty((self.tokens, rows.shape[1]))
        kernel = _kernel("moe_collect", self._mover, rows.dtype, TOP_K=self.top_k, WEIGHT=topk_weights.dtype)
        kernel(self._moves(out), rows, self.slots, topk_weights.contiguous(), out, out.shape[1])
        return out

    def _moves(self, x: Tensor) -> int:
        return self.tokens * cdiv(x.shape[1], self._mover.columns)


def _kernel(name: str, tile: RowTile, element: torch.dtype = torch.float16, **macros: int | torch.dtype) -> Kernel:
    sizes = {"STAGE": _STAGES.index(name), "ROWS": tile.rows, "COLUMNS": tile.columns}
    return get_kernel("moe_routing.cu", name, tile, ELEMENT=element, UNIT=8, **sizes, **macros)
