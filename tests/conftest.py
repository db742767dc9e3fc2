"""The suite runs the cuTile kernels on the GPU if there is one, and otherwise through the emulator."""

import gc
import os

import pytest
import torch
import transformers

from tests.helpers import ON_GPU
from tilegym import testing
from tilegym.backend import assert_backend_available
from tilegym.bench.models import load_model

if ON_GPU:
    assert_backend_available("cutile")  # a GPU that cannot run the kernels must not pass as one that did
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("large"):
            item.add_marker(pytest.mark.xdist_group("large"))
        if not ON_GPU and (item.get_closest_marker("gpu") or item.get_closest_marker("large")):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    yield
    if ON_GPU and torch.cuda.memory_reserved() > 2**29:  # the workers share one GPU
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture
def training():
    """`backend="cutile"` works on DEVICE, and unwritten memory is NaN."""
    with testing.poisoned_allocations() if ON_GPU else testing.emulate():
        yield


@pytest.fixture
def kernels(training):
    """The same, with no gradients."""
    with torch.no_grad():
        yield


@pytest.fixture
def canaries(monkeypatch):
    """Runs of 77 on either side of each tensor that a launcher allocates."""
    found = []

    def with_canaries(x, shape, dtype=None):
        size = torch.Size([shape] if isinstance(shape, int) else shape)
        space = x.new_full((size.numel() + 8192,), 77, dtype=dtype)
        found.extend((space[:4096], space[-4096:]))
        return space[4096:-4096].view(size).detach()

    def strided_with_canaries(x, shape, strides):
        return with_canaries(x, shape).as_strided(shape, strides).detach()

    monkeypatch.setattr(torch.Tensor, "new_empty", with_canaries)
    monkeypatch.setattr(torch.Tensor, "new_empty_strided", strided_with_canaries)
    return found


@pytest.fixture
def smol():
    """The tokenizer and the real weights of a small model."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        return transformers.AutoTokenizer.from_pretrained(name), load_model(name)
    except OSError:
        if not ON_GPU:
            raise
        pytest.skip("this GPU host cannot reach the Hugging Face Hub")
