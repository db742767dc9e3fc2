"""The causal convolution's gradients, in one pass over x and the incoming gradient.

A block slides along a few runs of tokens, as in the forward pass. It convolves each token again for the activation's
slope, and hands the token's gradient to the inputs in its window. An input has all its shares when it leaves the
window, so a run goes on for W - 1 tokens past its end. The sums for the weights and the bias stay in registers, and
each block writes them as a part for `sums.py`.
"""

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym._layout import empty_channels_last, empty_if, has_channels_last
from tilegym.configs.cutile import causal_conv as configs
from tilegym.configs.cutile.causal_conv import ConvTile
from tilegym.kernels.cutile.causal_conv import find_channels, find_documents, if_seen, read_tokens
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.sums import launch_sum
from tilegym.kernels.cutile.tile_math import Tile, activate_with_slope
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.operands import cdiv


@Kernel
def causal_conv_gradients(
    first_block: int,
    tile: ct.Constant[ConvTile],
    grad: ct.Array,
    x: ct.Array,
    state: ct.Array | None,
    weight: ct.Array,
    bias: ct.Array | None,
    seq_idx: ct.Array | None,
    grad_x: ct.Array | None,
    grad_state: ct.Array | None,
    parts_of_weight: ct.Array | None,
    parts_of_bias: ct.Array | None,
    taps: ct.Constant[int],
    activation: ct.Constant[str | None],
) -> None:
    part, channels = find_channels(first_block + ct.bid(0), x, tile)
    run, reach = tile.turns * tile.tokens, taps - 1
    batch, index = divmod(part, ct.cdiv(ct.int32(x.shape[2]), tile.runs * run))
    firsts = (index * tile.runs + ct.arange(tile.runs, dtype=ct.int32)[:, None]) * run
    at = (batch, channels[None, :])

    def fetch(array: ct.Array, iteration: Tile) -> tuple[Tile, ...]:
        first = iteration * tile.tokens
        return tuple(
            ct.gather(array, (*at, firsts + first + step), mask=first + step < run + reach)
            for step in ct.static_iter(range(tile.tokens))
        )

    earlier = tuple(read_tokens(x, state, at, firsts + shift) for shift in ct.static_iter(range(-reach, 0)))
    upcoming = fetch(x, 0), fetch(grad, 0)
    weights = tuple(ct.gather(weight, (at[1], tap)).astype(ct.float32) for tap in ct.static_iter(range(taps)))
    start = 0.0 if bias is None else ct.gather(bias, at[1]).astype(ct.float32)
    zeros = ct.zeros((tile.runs, tile.channels), ct.float32)
    of_earlier = tuple(zeros for _ in ct.static_iter(range(reach)))
    of_weights, of_bias = (*of_earlier, zeros), zeros

    for iteration in range(ct.cdiv(run + reach, tile.tokens)):
        (tokens, grads), upcoming = upcoming, (fetch(x, iteration + 1), fetch(grad, iteration + 1))
        goes_on = find_documents(seq_idx, at, firsts + iteration * tile.tokens, tile.tokens, taps)
        for step in ct.static_iter(range(tile.tokens)):
            window, links = (*earlier, tokens[step].astype(ct.float32)), goes_on[step : step + reach]
            seen = tuple(if_seen(window[tap], links[tap:]) for tap in ct.static_iter(range(taps)))
            of_total = grads[step].astype(ct.float32)
            if activation is not None:
                total = start
                for tap in ct.static_iter(range(taps)):
                    total += weights[tap] * seen[tap]
                of_total *= activate_with_slope(total, activation)[1]

            own = ct.where(iteration < tile.turns, of_total, 0.0)  # past the end, it is the next run's
            of_weights = tuple(of_weights[tap] + own * seen[tap] for tap in ct.static_iter(range(taps)))
            of_bias += own
            so_far = (*of_earlier, zeros)
            of_window = tuple(
                so_far[tap] + weights[tap] * if_seen(of_total, links[tap:]) for tap in ct.static_iter(range(taps))
            )
            earlier, of_earlier = window[1:], of_window[1:]

            leaving = iteration * tile.tokens + step - reach
            if grad_x is not None:
                is_own = (leaving >= 0) & (leaving < run)
                ct.scatter(grad_x, (*at, firsts + leaving), of_window[0].astype(grad_x.dtype), mask=is_own)
            if grad_state is not None:  # x's own tokens fall past its end
                slots = firsts + leaving + grad_state.shape[2]
                ct.scatter(grad_state, (*at, slots), of_window[0].astype(grad_state.dtype))

    if parts_of_weight is not None:
        for tap in ct.static_iter(range(taps)):
            ct.scatter(parts_of_weight, (part, channels, tap), ct.sum(of_weights[tap], 0))
    if parts_of_bias is not None:
        ct.scatter(parts_of_bias, (part, channels), ct.sum(of_bias, 0))


@BACKEND.implements_training_op
def causal_conv_backward(
    wanted: list[bool],
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    seq_idx: Tensor | None,
    activation: str | None,
) -> tuple[Tensor | None, ...]:
    (batch, channels, tokens), taps = x.shape, weight.shape[1]
    grad_x = empty_channels_last(x) if wanted[0] else None
    grad_weight, grad_bias = map(empty_if, wanted[1:3], (weight, bias))
    grad_state = state.new_zeros(state.shape) if wanted[3] and state is not None else None
    tile = configs.causal_conv_backward(gpu_of(x), taps)
    count = batch * cdiv(tokens, tile.runs * tile.turns * tile.tokens)
    rows = cdiv(count, 16) * 16  # so that a length does not change what the compiler specialises on
    totals = (grad_weight, grad_bias)
    parts = [None if total is None else x.new_empty((rows, *total.shape), dtype=torch.float32) for total in totals]

    grad, x = (each if has_channels_last(each) else each.mT.contiguous().mT for each in (grad, x))
    state, written_state = (state, grad_state) if taps > 1 else (None, None)
    arrays = (grad, x, state, weight, bias, seq_idx, grad_x, written_state, *parts)
    causal_conv_gradients.launch(count * cdiv(channels, tile.channels), tile, *arrays, taps, activation)
    for each, total in zip(parts, totals, strict=True):
        if total is not None and count == 0:
            total.zero_()
        elif total is not None and each is not None:
            launch_sum(each[:count].flatten(1), total.flatten()[None])
    return grad_x, grad_weight, grad_bias, grad_state
