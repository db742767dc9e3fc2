"""Gated activations: two reads and a write per element, in small tiles so that many blocks keep memory busy."""

import cuda.tile as ct
from torch import Tensor

from tilegym.configs import cutile as configs
from tilegym.configs.cutile import RowTile
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.cutile.registration import implements
from tilegym.kernels.cutile.tile_math import activate, cdiv, load_rows, store_rows


@Kernel
def gated_rows(
    first_block: int,
    tile: ct.Constant[RowTile],
    gate: ct.Array,
    up: ct.Array,
    out: ct.Array,
    activation: ct.Constant[str],
) -> None:
    at = divmod(first_block + ct.bid(0), ct.num_tiles(out, 1, (tile.rows, tile.columns)))
    store_rows(out, at, activate(load_rows(gate, at, tile), activation) * load_rows(up, at, tile))


@implements("gated_activation")
def gated_activation(gate: Tensor, up: Tensor, *, activation: str) -> Tensor:
    return _gate(gate, up, gate.new_empty(gate.shape), activation)


@implements("silu_and_mul")
def silu_and_mul(input: Tensor, out: Tensor | None) -> Tensor:
    half = input.shape[-1] // 2
    gate, up = input[..., :half], input[..., half:]
    return _gate(gate, up, gate.new_empty(gate.shape) if out is None else out, "silu")


def _gate(gate: Tensor, up: Tensor, out: Tensor, activation: str) -> Tensor:
    size = out.numel()
    if size:
        # Dense operands are one long row, which leaves a single tile partly empty.
        width = size if gate.is_contiguous() and up.is_contiguous() else out.shape[-1]
        tile = configs.ELEMENTWISE
        blocks = cdiv(size // width, tile.rows) * cdiv(width, tile.columns)
        operands = (gate.reshape(-1, width), up.reshape(-1, width), out.view(-1, width))
        gated_rows.launch(blocks, tile, *operands, activation)
    return out
