import contextlib
import gc
import importlib

import pytest
import torch

from tilegym import testing
from tilegym.configs import describe_gpu
from tilegym.kernels import registration
from tilegym.testing.emulator import H100

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"

each_dtype = pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32], ids=["bf16", "fp16", "fp32"]
)
each_backend = pytest.mark.parametrize("backend", ["kernels", "pytorch"], indirect=True)
cutile_only = pytest.mark.kernel_backends("cutile")
on_each_language = pytest.mark.kernel_backends("cutile", "triton")

KERNEL_BACKEND = "cutile"  # the `kernel_backend` fixture sets it


def gpu_under_test():
    """The real one or the emulator's, as `--rules-of` makes it look."""
    return describe_gpu(0) if ON_GPU else H100.as_forced()


def on_hopper():
    return ON_GPU and gpu_under_test().arch == 90


def needs_float8():
    if gpu_under_test().arch < 90:
        pytest.skip("float8 needs Hopper or later")


def under_test():
    return KERNEL_BACKEND


def keep_off_the_gpu(backend, monkeypatch):
    for index in range(torch.cuda.device_count()):
        monkeypatch.setitem(registration._gpu_problems, (backend, index), "it is not under test")


def dev_module(name):
    """Part of the `dev` extra. A GPU host may run the suite without it."""
    return pytest.importorskip(name) if ON_GPU else importlib.import_module(name)


def randn(*shape, dtype=torch.bfloat16, scale=1.0):
    """Drawn on the CPU, so that the emulator and the GPU get the same numbers."""
    return (torch.randn(shape) * scale).to(DEVICE, dtype)


def fp8(*shape, scale=1.0):
    return randn(*shape, dtype=torch.float8_e4m3fn, scale=scale)


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def slots_for(n):
    """Sources and targets for n rows and a pool of n + 2. Every third row starts afresh."""
    targets = torch.randperm(n + 2, device=DEVICE)[:n]
    return targets.where(torch.arange(n, device=DEVICE) % 3 < 2, -1).int(), targets


def off_by_one(x):
    """The same values, starting one element into their storage, so that nothing is aligned."""
    return torch.cat((x.new_zeros(1), x.flatten()))[1:].view(x.shape)


@contextlib.contextmanager
def capturing():
    """A new CUDA graph. Collecting an older one, such as a skipped test's, would end its capture with an error."""
    gc.disable()
    try:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            yield graph
    finally:
        gc.enable()


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def check(op, *args, **kwargs):
    return testing.assert_matches_reference(op, *args, backend=under_test(), **kwargs)


def trainable(*tensors):
    return [x.detach().requires_grad_() for x in tensors]


def check_gradients(op, *args, **kwargs):
    return testing.assert_gradients_match_reference(op, *args, backend=under_test(), **kwargs)
