"""Configs for the Triton kernels. They are an H100's; other GPUs get tiles that fit their shared memory.

Every distinct config is a compile. So a rule may follow a model's sizes closely, but lengths only coarsely.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

from tilegym.configs import Gpu


@dataclass(frozen=True, kw_only=True)
class Config:
    warps: int = 4
    stages: int = 1  # how many steps of a loop have their loads in flight
    occupancy: int = 1  # blocks per multiprocessor, where the launcher decides how many there are
    starts_early: bool = False  # while the previous kernel ends; it must then wait for that one to read its results

    @property
    def options(self) -> dict[str, Any]:
        early = {"launch_pdl": True} if self.starts_early else {}
        return {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True, **early}

    def resident_blocks(self, gpu: Gpu) -> int:
        return gpu.multiprocessors * self.occupancy


@dataclass(frozen=True)
class RowTile(Config):
    rows: int
    columns: int


@dataclass(frozen=True)
class GemmTile(Config):
    m: int
    n: int
    k: int
    splits: int = 1
    overlaps: bool = False  # whether a resident block loads for its next tile while it finishes this one


@dataclass(frozen=True)
class AttentionTile(Config):
    rows: int
    keys: int
    features: int
    value_features: int

    def fit_for(self, gpu: Gpu) -> "AttentionTile":
        """Hopper's warpgroup products need 64 rows. On narrow heads, Triton 3.6's code for them now and then faults."""
        if gpu.compiled_for != 90 or min(self.features, self.value_features) >= 64:
            return self
        return dataclasses.replace(self, rows=min(self.rows, 32), keys=min(self.keys, 32), warps=4)
