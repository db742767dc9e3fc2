"""The suite runs the cuTile kernels on the GPU if there is one, and otherwise through the emulator."""

import contextlib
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
def _fresh_state(request):
    torch.manual_seed(0)
    yield
    if ON_GPU and request.node.get_closest_marker("large"):
        torch.cuda.empty_cache()


@pytest.fixture
def kernels():
    """`backend="cutile"` works on DEVICE, no gradient is asked for, and unwritten memory is NaN."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(testing.poisoned_allocations() if ON_GPU else testing.emulate())
        stack.enter_context(torch.no_grad())
        yield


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
