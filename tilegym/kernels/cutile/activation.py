"""Gated activations: two reads and a write per element, in small tiles so that many blocks keep memory busy."""

import functools
from typing import Any

import cuda.tile as ct
from torch import Tensor

from tilegym.configs import cutile as configs
from tilegym.configs.cutile import RowTile
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.tile_math import activate, activate_with_slope, divide, load_rows, store_rows
from tilegym.kernels.shared import activation as shared
from tilegym.kernels.shared.operands import cdiv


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


@Kernel
def gated_gradients(
    first_block: int,
    tile: ct.Constant[RowTile],
    grad: ct.Array,
    gate: ct.Array,
    up: ct.Array | None,
    out: ct.Array | None,
    grad_gate: ct.Array | None,
    grad_up: ct.Array | None,
    activation: ct.Constant[str],
) -> None:
    at = divmod(first_block + ct.bid(0), ct.num_tiles(gate, 1, (tile.rows, tile.columns)))
    grads, ups = load_rows(grad, at, tile), 1.0 if up is None else load_rows(up, at, tile)
    activated, slope = activate_with_slope(load_rows(gate, at, tile), activation)
    if out is not None:  # where the activation underflows, so does its slope
        ups = ct.where(activated == 0, 0.0, divide(load_rows(out, at, tile), activated))
    if grad_gate is not None:
        store_rows(grad_gate, at, grads * ups * slope)
    if grad_up is not None:
        store_rows(grad_up, at, grads * activated)


def _launch(kernel: Kernel, first: Tensor, *rest: Any) -> None:
    tile = configs.ELEMENTWISE
    kernel.launch(cdiv(first.shape[0], tile.rows) * cdiv(first.shape[1], tile.columns), tile, first, *rest)


shared.register(BACKEND, functools.partial(_launch, gated_rows), functools.partial(_launch, gated_gradients))
