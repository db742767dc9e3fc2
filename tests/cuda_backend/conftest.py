import pytest
import torch

from tests.helpers import on_hopper
from tilegym import testing
from tilegym.testing.emulator import H100, standing_in


@pytest.fixture
def hopper():
    """The kernels really run, and unwritten memory is NaN."""
    if not on_hopper():
        pytest.skip("needs a Hopper GPU")
    torch.manual_seed(0)
    with testing.poisoned_allocations():
        yield


@pytest.fixture
def launched():
    """The backend takes CPU tensors, and lists the kernels that it would launch on an H100."""
    kernels = []
    with standing_in(H100, cuda=lambda grid, kernel, arguments: kernels.append(kernel)):
        yield kernels
