"""Which tile sizes and compiler hints a kernel gets. A table or a rule answers at once: no call ever searches."""

import functools
from dataclasses import dataclass

import torch

# What a block may have, in KiB, for building kernels without the GPU.
_SHARED_KIB = {0: 64, 80: 163, 90: 227, 100: 227}
MEASURED_ARCH = 90  # on which the kernels have been timed against cuBLAS and cuDNN
DECODING_ROWS = 64  # up to which reading the weights sets a product's time, on every supported GPU

forced_arch: int | None = None  # `tilegym.testing.cards` sets it, to run another card's configs on this one


@dataclass(frozen=True)
class Gpu:
    """What the rules need to know of a GPU."""

    arch: int  # 90 for sm_90, and 0 for any of AMD's
    multiprocessors: int
    shared_kib: int  # per block
    name: str = ""  # which picks the tables
    real_arch: int | None = None  # set if it only follows the rules of `arch`

    @classmethod
    def typical(cls, arch: int) -> "Gpu":
        return cls(arch, 132, _SHARED_KIB.get(arch, 99))

    def as_forced(self) -> "Gpu":
        """As the rules see it: with a `forced_arch`, like such a card, and with no name and so no tables."""
        if forced_arch is None:
            return self
        shared_kib = min(self.shared_kib, self.typical(forced_arch).shared_kib)
        return Gpu(forced_arch, self.multiprocessors, shared_kib, real_arch=self.compiled_for)

    @property
    def compiled_for(self) -> int:
        return self.arch if self.real_arch is None else self.real_arch

    @property
    def is_amd(self) -> bool:
        return self.arch == 0

    @property
    def is_roomy(self) -> bool:
        return self.shared_kib >= 227

    @property
    def has_tma(self) -> bool:
        """Whether it has a copy engine for tiles."""
        return self.arch >= 90


@functools.cache
def describe_gpu(index: int) -> Gpu:
    properties = torch.cuda.get_device_properties(index)
    arch = 0 if torch.version.hip else 10 * properties.major + properties.minor
    shared = getattr(properties, "shared_memory_per_block" if torch.version.hip else "shared_memory_per_block_optin")
    return Gpu(arch, properties.multi_processor_count, shared // 1024, properties.name).as_forced()


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def padded_head_dims(features: int, value_features: int) -> tuple[int, int]:
    return max(next_power_of_2(features), 16), max(next_power_of_2(value_features), 16)


def size_class(length: int) -> int:
    """The next of 1, 16, 64, 256, ... Lengths within a class share their measurements."""
    limit = 1 if length <= 1 else 16
    while length > limit:
        limit *= 4
    return limit
