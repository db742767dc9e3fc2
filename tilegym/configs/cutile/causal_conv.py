"""Configs for the causal convolution."""

from dataclasses import dataclass

from tilegym.configs import Gpu, next_power_of_2
from tilegym.configs.cutile import Config, RowTile
from tilegym.configs.rules import tunable, vary


@dataclass(frozen=True)
class ConvTile(Config):
    channels: int
    runs: int  # side by side
    tokens: int  # of a run in one iteration; all runs together have at least as many as a filter has taps
    turns: int = 1  # iterations of a block's loop; tuning tables store it under this name


CONV_UPDATE = ConvTile(256, 1, 1, warps=4)


@tunable(
    vary("channels runs tokens", (64, 16, 4), (128, 8, 4), (128, 8, 8), (256, 4, 2), (512, 2, 4), (8, 128, 1)),
    vary("turns", 1, 2, 4, 8),
    vary("occupancy", 3, 4, 5, 6),
)
def causal_conv(gpu: Gpu, channels_last: bool) -> ConvTile:
    """Neighbouring threads take neighbours in memory."""
    return ConvTile(256, 4, 4, 4, warps=4, occupancy=4) if channels_last else ConvTile(4, 256, 1, warps=4, occupancy=6)


@tunable(
    vary("channels runs", (64, 8), (128, 4), (256, 2), (256, 4), (512, 1)),
    vary("tokens turns", (2, 16), (4, 4), (4, 8), (4, 16)),
    vary("occupancy", 2, 3, 4),
)
def causal_conv_backward(gpu: Gpu, taps: int) -> ConvTile:
    """A thread has four channels, as each needs some four registers for a tap."""
    return ConvTile(128, 4, 4, 8, warps=4, occupancy=4 if taps <= 4 else 2)


@tunable(vary("rows", 128, 256, 512, 1024), vary("occupancy", 4, 8))
def causal_conv_step(gpu: Gpu, taps: int) -> RowTile:
    """Channels by taps."""
    return RowTile(512, next_power_of_2(taps), warps=4, occupancy=8)
