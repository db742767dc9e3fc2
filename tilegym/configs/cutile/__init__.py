"""Configs for the cuTile kernels, from sweeps on an H100. Other GPUs get tiles that fit them and do not spill.

Every distinct config is a compile. So a rule may follow a model's sizes closely, but lengths only coarsely.
"""

from dataclasses import dataclass

from tilegym.configs import Gpu


@dataclass(frozen=True, kw_only=True)
class Config:
    """Compiler hints, which move a kernel's time by 2x or more. None leaves one to the compiler."""

    occupancy: int | None = None  # blocks per multiprocessor
    warps: int | None = None
    cluster: int | None = None  # multiprocessors that share one block, and so its loads
    starts_early: bool = False  # while the previous kernel ends; it must then wait for that one to read its results

    def resident_blocks(self, gpu: Gpu) -> int:
        """How many blocks the GPU runs at once."""
        return gpu.multiprocessors * (self.occupancy or 1) // (self.cluster or 1)


@dataclass(frozen=True)
class RowTile(Config):
    rows: int
    columns: int


@dataclass(frozen=True)
class GemvTile(Config):
    rows: int
    columns: int
    chunks: int  # how many such tiles of weights are in flight at once


@dataclass(frozen=True)
class GemmTile(Config):
    m: int
    n: int
    k: int
    latency: int | None = None  # 1 to 10; a higher one has the compiler load further ahead
    splits: int = 1


@dataclass(frozen=True)
class FewRowsTile(GemmTile):
    extra: int = 0  # the columns of a block's second, narrow tile; it divides n


@dataclass(frozen=True)
class AttentionTile(Config):
    rows: int
    keys: int
    features: int  # in prefill and backward, also the sum of two powers of two: the head is then two tiles
    value_features: int
    latency: int = 3
    peels: bool = False  # whether key tiles that need no mask get a loop of their own
