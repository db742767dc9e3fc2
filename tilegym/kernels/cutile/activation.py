"""Gated activations: two reads and a write per element, in small tiles so that many blocks keep memory busy."""

from typing import Any

import cuda.tile as ct
from torch import Tensor

from tilegym._layout import empty_if
from tilegym.configs import cutile as configs
from tilegym.configs.cutile import RowTile
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.cutile.registration import implements, implements_step
from tilegym.kernels.cutile.tile_math import activate, activate_with_slope, cdiv, divide, load_rows, store_rows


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


@implements("gated_activation")
def gated_activation(gate: Tensor, up: Tensor, *, activation: str) -> Tensor:
    out = gate.new_empty(gate.shape)
    _launch(gated_rows, (gate, up, out), activation)
    return out


@implements("silu_and_mul")
def silu_and_mul(input: Tensor, out: Tensor | None) -> Tensor:
    gate, up = _halves(input)
    out = gate.new_empty(gate.shape) if out is None else out
    _launch(gated_rows, (gate, up, out), "silu")
    return out


@implements_step
def activation_backward(
    grad: Tensor, gate: Tensor, up: Tensor | None, out: Tensor | None, activation: str, wanted: list[bool]
) -> tuple[Tensor | None, ...]:
    results = tuple(empty_if(flag, gate) for flag in wanted)
    _launch(gated_gradients, (grad, gate, up, out, *results), activation)
    return results


@implements_step
def silu_and_mul_backward(grad: Tensor, input: Tensor) -> Tensor:
    grad_input = input.new_empty(input.shape)
    _launch(gated_gradients, (grad, *_halves(input), None, *_halves(grad_input)), "silu")
    return grad_input


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    half = x.shape[-1] // 2
    return x[..., :half], x[..., half:]


def _launch(kernel: Kernel, arrays: tuple[Any, ...], activation: str) -> None:
    size, tile = arrays[0].numel(), configs.ELEMENTWISE
    if size:
        # Dense operands are one long row, which leaves a single tile partly empty.
        width = size if all(x is None or x.is_contiguous() for x in arrays) else arrays[0].shape[-1]
        blocks = cdiv(size // width, tile.rows) * cdiv(width, tile.columns)
        kernel.launch(blocks, tile, *(None if x is None else x.reshape(-1, width) for x in arrays), activation)
