"""The calls to the CUDA driver that `cuda.core` has no counterpart for."""

import functools
from typing import Any


@functools.cache
def _bindings() -> Any:
    """For the functions on every launch's way, where an import statement would cost microseconds."""
    from cuda.bindings import driver

    return driver


def checked(outcome: tuple[Any, ...]) -> Any:
    """What a driver call returned after its status, if anything."""
    status, *results = outcome
    if status != 0:
        _, meaning = _bindings().cuGetErrorString(status)
        raise RuntimeError(f"the CUDA driver answered {status.name}: {meaning.decode() if meaning else 'unknown'}")
    return results[0] if results else None


def bind_context(device: int) -> None:
    """A thread that has only allocated, such as autograd's, has no context yet. The driver's calls need one."""
    driver = _bindings()
    if not int(checked(driver.cuCtxGetCurrent())):
        context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device))))
        checked(driver.cuCtxSetCurrent(context))


def allow_all_shared_memory(kernel: Any, device: int) -> None:
    """A launch gets more than 48 KiB only after this."""
    from cuda.bindings import driver

    of_kernel, gpu = driver.CUfunction_attribute, checked(driver.cuDeviceGet(device))
    limit = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    static = checked(driver.cuKernelGetAttribute(of_kernel.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, kernel.handle, gpu))
    rest = checked(driver.cuDeviceGetAttribute(limit, gpu)) - static
    dynamic = of_kernel.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(driver.cuKernelSetAttribute(dynamic, rest, kernel.handle, gpu))


def launch(
    stream: int, blocks: int, threads: int, shared_bytes: int, starts_early: bool, kernel: Any, parameters: int
) -> None:
    """`cuda.core.launch` passes no struct by value. `parameters` is the address of a `Parameters`."""
    config = _launch_config(stream, blocks, threads, shared_bytes, starts_early)
    checked(_bindings().cuLaunchKernelEx(config, int(kernel.handle), parameters, 0))


@functools.lru_cache(maxsize=1024)
def _launch_config(stream: int, blocks: int, threads: int, shared_bytes: int, starts_early: bool) -> Any:
    from cuda.bindings import driver

    config, early = driver.CUlaunchConfig(), driver.CUlaunchAttribute()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, driver.CUstream(stream)
    if starts_early:
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [early], 1
    return config
