"""Which tile sizes and compiler hints a kernel gets. A rule answers at once: no call ever searches."""

import functools
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Gpu:
    """What the rules need to know of a GPU."""

    arch: int  # 90 for sm_90
    multiprocessors: int

    @property
    def is_roomy(self) -> bool:
        """Whether a block gets 227 KiB of shared memory. Other GPUs give it 99 KiB, or 163 on sm_80."""
        return 90 <= self.arch < 120


@functools.cache
def describe_gpu(index: int) -> Gpu:
    properties = torch.cuda.get_device_properties(index)
    return Gpu(10 * properties.major + properties.minor, properties.multi_processor_count)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
