"""`emulate`: running a kernel backend on CPU tensors."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tilegym.backend.plans import forget_plans
from tilegym.configs import Gpu
from tilegym.kernels import devices

H100 = Gpu.typical(90)

_LANGUAGES = {"cutile": "cuda-tile, which is made for Linux and Windows", "triton": "triton, which is made for Linux"}


@contextlib.contextmanager
def standing_in(gpu: Gpu, **launchers: Callable[..., None]) -> Iterator[None]:
    """Have the named backends accept CPU tensors, plan for `gpu`, and hand each launch to their function."""
    previous, devices.stand_in = devices.stand_in, devices.StandIn(gpu, launchers)
    forget_plans()
    try:
        yield
    finally:
        devices.stand_in = previous
        forget_plans()  # they would go on sending CPU tensors here


@contextlib.contextmanager
def poisoned_allocations() -> Iterator[None]:
    """Fill what `torch.empty` returns with NaN, or the largest integer, so that an unwritten element shows.

    Example:
        >>> from tilegym import testing
        >>> with testing.poisoned_allocations():
        ...     torch.empty(2)
        tensor([nan, nan])
    """
    mode, warn_only = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torch.use_deterministic_algorithms(True, warn_only=warn_only or not mode)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(mode, warn_only=warn_only)


@contextlib.contextmanager
def emulate(backend: str = "cutile") -> Iterator[None]:
    """Within the block, in all threads, a backend runs its kernels on CPU tensors, with Hopper's configs.

    Undetermined padding and fresh outputs are NaN, and an access out of bounds raises `EmulationError`. It cannot show
    a race or a compiler fault.

    Args:
        backend: "cutile" or "triton".

    Raises:
        ValueError: it is another backend.
        ImportError: its language is not installed.

    Example:
        >>> from tilegym import testing
        >>> with testing.emulate():
        ...     ops.softmax(torch.zeros(1, 2), backend="cutile")
        tensor([[0.5000, 0.5000]])
    """
    if backend not in ("cutile", "triton"):
        raise ValueError(f"backend: expected 'cutile' or 'triton', got {backend!r}")
    with standing_in(H100.as_forced(), **{backend: _launcher_of(backend)}), poisoned_allocations():
        yield


def emulate_launch(grid: tuple[int, ...], kernel: Any, args: tuple[Any, ...]) -> None:
    """`ct.launch` for CPU tensors, less the stream.

    Args:
        grid: the number of blocks along each axis.
        kernel: a `ct.kernel`, which names its language `ct`.
        args: its arguments, with CPU tensors for its arrays.

    Raises:
        EmulationError: the kernel does something that cuTile refuses, or leaves undefined.
        ImportError: cuda-tile is not installed.

    Example:
        >>> from tilegym import testing
        >>> import cuda.tile as ct
        >>> @ct.kernel
        ... def double(x):
        ...     ct.store(x, (ct.bid(0),), 2 * ct.load(x, (ct.bid(0),), (2,)))
        >>> x = torch.arange(4.0)
        >>> testing.emulate_launch((2,), double, (x,))
        >>> x
        tensor([0., 2., 4., 6.])
    """
    _launcher_of("cutile")(grid, kernel, args)


def _launcher_of(backend: str) -> Callable[..., None]:
    """Imported late, as a backend's language may not be installed."""
    try:
        if backend == "cutile":
            from tilegym.testing.blocks import run_blocks

            return run_blocks
        from tilegym.testing.interpreter import interpret_launch

        return interpret_launch
    except ImportError as error:
        raise ImportError(f"emulating {backend} needs the package {_LANGUAGES[backend]}: {error}") from error
