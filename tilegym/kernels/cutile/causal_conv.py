"""A causal depthwise convolution of a few taps. It is bound by memory, so the aim is to read each token once.

A block owns some channels of a few runs of tokens, side by side, and slides a window along the runs. It takes a few
tokens in each iteration, unrolled so that their loads are in flight together, and asks for the next iteration's before
it works on these. Weights reach its threads through shared memory, which all the iterations pay for once. If tokens and
not channels are neighbours in memory, a run is one token. A tap that reaches into an earlier document meets 0.

In decoding there is one token, and the block that convolves it also shifts it into the state.
"""

from typing import Any

import cuda.tile as ct
from torch import Tensor

from tilegym._layout import empty_channels_like, has_channels_last
from tilegym.backend.tracing import is_traced
from tilegym.configs.cutile import causal_conv as configs
from tilegym.configs.cutile.causal_conv import ConvTile
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.slots import UNSEEN_WRITE
from tilegym.kernels.cutile.tile_math import Tile, activate
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.operands import cdiv

MAX_TAPS = 8  # the window and the weights are in registers
SLOTS = 4  # of a state, moved at once


@Kernel
def causal_conv(
    first_block: int,
    tile: ct.Constant[ConvTile],
    x: ct.Array,
    state: ct.Array | None,
    weight: ct.Array,
    bias: ct.Array | None,
    seq_idx: ct.Array | None,
    out: ct.Array,
    taps: ct.Constant[int],
    activation: ct.Constant[str | None],
) -> None:
    rest, channels = find_channels(first_block + ct.bid(0), x, tile)
    run = tile.turns * tile.tokens
    batch, index = divmod(rest, ct.cdiv(ct.int32(x.shape[2]), tile.runs * run))
    firsts = (index * tile.runs + ct.arange(tile.runs, dtype=ct.int32)[:, None]) * run
    at = (batch, channels[None, :])
    if state is not None and index == 0:  # no later block reaches back that far
        _convolve(x, state, weight, bias, seq_idx, out, at, firsts, tile, taps, activation)
    else:
        _convolve(x, None, weight, bias, seq_idx, out, at, firsts, tile, taps, activation)


@Kernel
def causal_conv_update(
    first_block: int,
    tile: ct.Constant[ConvTile],
    x: ct.Array,
    state: ct.Array,
    weight: ct.Array,
    bias: ct.Array | None,
    out: ct.Array | None,
    taps: ct.Constant[int],
    activation: ct.Constant[str | None],
) -> None:
    """Shift x into the state. With `out`, x is one token, which is convolved first."""
    batch, channels = find_channels(first_block + ct.bid(0), x, tile)
    if out is not None:
        _convolve(x, state, weight, bias, None, out, (batch, channels), 0, tile, taps, activation)
    at, length = (batch, channels[:, None]), ct.int32(state.shape[2])
    for step in range(ct.cdiv(length, SLOTS)):  # upwards, so that no slot is written before it is read
        slots = step * SLOTS + ct.arange(SLOTS, dtype=ct.int32)[None, :]
        ct.scatter(state, (*at, slots), read_tokens(x, state, at, slots - length + x.shape[2]).astype(state.dtype))


def find_channels(block: Tile, x: ct.Array, tile: ConvTile) -> tuple[Tile, Tile]:
    """What is left of the block's number, and its channels."""
    rest, index = divmod(block, ct.cdiv(ct.int32(x.shape[1]), tile.channels))
    return rest, index * tile.channels + ct.arange(tile.channels, dtype=ct.int32)


def _convolve(
    x: ct.Array,
    state: ct.Array | None,
    weight: ct.Array,
    bias: ct.Array | None,
    seq_idx: ct.Array | None,
    out: ct.Array,
    at: tuple[Tile, Tile],
    firsts: Tile,
    tile: ConvTile,
    taps: int,
    activation: str | None,
) -> None:
    """A run of tokens from each of `firsts` on, of the batch row and the channels `at`."""

    def fetch(iteration: Tile) -> tuple[Tile, ...]:
        first, is_own = firsts + iteration * tile.tokens, iteration < tile.turns
        return tuple(ct.gather(x, (*at, first + step), mask=is_own) for step in ct.static_iter(range(tile.tokens)))

    earlier = tuple(read_tokens(x, state, at, firsts + shift) for shift in ct.static_iter(range(1 - taps, 0)))
    upcoming = fetch(0)
    weights = tuple(ct.gather(weight, (at[1], tap)).astype(ct.float32) for tap in ct.static_iter(range(taps)))
    start = 0.0 if bias is None else ct.gather(bias, at[1]).astype(ct.float32)
    for iteration in range(tile.turns):
        tokens, upcoming, window = upcoming, fetch(iteration + 1), earlier
        goes_on = find_documents(seq_idx, at, firsts + iteration * tile.tokens, tile.tokens, taps)
        for step in ct.static_iter(range(tile.tokens)):
            window = (*window, tokens[step].astype(ct.float32))
            total = start
            for tap in ct.static_iter(range(taps)):
                total += weights[tap] * if_seen(window[step + tap], goes_on[step + tap : step + taps - 1])
            token = firsts + iteration * tile.tokens + step
            ct.scatter(out, (*at, token), activate(total, activation).astype(out.dtype))
        earlier = window[tile.tokens :]


def read_tokens(x: ct.Array, state: ct.Array | None, at: tuple[Tile, Tile], tokens: Tile) -> Tile:
    """Tokens of x in fp32. Those before it are the state's last, or zeros."""
    values = ct.gather(x, (*at, tokens)).astype(ct.float32)
    if state is None:
        return values
    return ct.where(tokens < 0, ct.gather(state, (*at, tokens + state.shape[2])).astype(ct.float32), values)


def find_documents(seq_idx: ct.Array | None, at: tuple[Tile, Tile], firsts: Tile, tokens: int, taps: int) -> Tile:
    """For each token in the windows of so many from `firsts` on: whether the next one is of its document."""
    if seq_idx is None:
        return ()
    numbers = tuple(ct.gather(seq_idx, (at[0], firsts + shift)) for shift in ct.static_iter(range(1 - taps, tokens)))
    return tuple(numbers[place] == numbers[place + 1] for place in ct.static_iter(range(tokens + taps - 2)))


def if_seen(value: Tile, goes_on: tuple[Tile, ...]) -> Tile:
    """0 unless the document goes on at each of these tokens."""
    if len(goes_on) == 0:
        return value
    is_seen = goes_on[0]
    for place in ct.static_iter(range(1, len(goes_on))):
        is_seen = is_seen & goes_on[place]
    return ct.where(is_seen, value, 0.0)


def too_many_taps(x: Tensor, weight: Tensor, *_: Any, **__: Any) -> str | None:
    return f"it takes at most {MAX_TAPS} taps, got {weight.shape[1]}" if weight.shape[1] > MAX_TAPS else None


def _declines_update(x: Tensor, conv_state: Tensor, weight: Tensor, *_: Any, **__: Any) -> str | None:
    return UNSEEN_WRITE if is_traced() else too_many_taps(x, weight)


@BACKEND.implements("causal_conv1d", declines=too_many_taps)
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    activation: str | None,
    initial_state: Tensor | None,
    seq_idx: Tensor | None,
) -> Tensor:
    (batch, channels, tokens), taps = x.shape, weight.shape[1]
    out, tile = empty_channels_like(x), configs.causal_conv(gpu_of(x), has_channels_last(x))
    blocks = batch * cdiv(tokens, tile.runs * tile.turns * tile.tokens) * cdiv(channels, tile.channels)
    state = initial_state if taps > 1 else None
    causal_conv.launch(blocks, tile, x, state, weight, bias, seq_idx, out, taps, activation)
    return out


@BACKEND.implements("causal_conv1d_update", declines=_declines_update)
def causal_conv1d_update(
    x: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None, *, activation: str | None
) -> Tensor:
    (batch, channels, tokens), tile = x.shape, configs.CONV_UPDATE
    if tokens == 1 and conv_state.numel():
        out = step_out = empty_channels_like(x)
    else:
        out = causal_conv1d(x, weight, bias, activation=activation, initial_state=conv_state, seq_idx=None)
        step_out = None
    blocks = batch * cdiv(channels, tile.channels) if tokens and conv_state.numel() else 0
    causal_conv_update.launch(blocks, tile, x, conv_state, weight, bias, step_out, weight.shape[1], activation)
    return out
