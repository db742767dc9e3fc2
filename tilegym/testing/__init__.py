"""Tools for testing kernels without a GPU, and for judging any backend's results."""

from tilegym.testing.accuracy import (
    assert_close,
    assert_gradients_match_reference,
    assert_matches_reference,
    relative_error,
)
from tilegym.testing.emulator import emulate, emulate_launch, poisoned_allocations
from tilegym.testing.tiles import EmulationError

__all__ = [
    "EmulationError",
    "assert_close",
    "assert_gradients_match_reference",
    "assert_matches_reference",
    "emulate",
    "emulate_launch",
    "poisoned_allocations",
    "relative_error",
]
