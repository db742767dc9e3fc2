"""Running another card's configs on the GPU that is present, or in the emulator."""

import contextlib
from collections.abc import Iterator

from tilegym import configs
from tilegym.configs import tables
from tilegym.kernels import registration

OTHER_ARCHS = (80, 86, 89, 100, 120)


@contextlib.contextmanager
def rules_of(arch: int) -> Iterator[None]:
    """Within the block, this process chooses tiles and backends as on an sm_`arch` that has no tuning table.

    No launch overlaps the one before, and `cuda` is unavailable. Kernels are still compiled for the real GPU, so this
    shows that the other card's tiles are right, and not that its compiler is. Enter it before `emulate`.
    """
    if arch not in OTHER_ARCHS:
        raise ValueError(f"arch: expected one of {OTHER_ARCHS}, got {arch!r}")
    previous = configs.forced_arch
    _force(arch)
    try:
        yield
    finally:
        _force(previous)


def _force(arch: int | None) -> None:
    configs.forced_arch = arch
    configs.describe_gpu.cache_clear()
    registration.forget_gpu_problems()
    tables.reload()  # which also drops the plans
