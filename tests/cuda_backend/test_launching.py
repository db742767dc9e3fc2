from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.cuda_backend.helpers import on_hopper, randn
from tests.helpers import assert_identical, capturing
from tilegym import ops
from tilegym.backend.launching import compile_ahead
from tilegym.kernels.cuda.launch import get_kernel

pytestmark = on_hopper


def both_kinds(x):
    """A kernel with tensor maps, and one without."""
    return ops.attention(x, x, x, causal=True, backend="cuda"), ops.softmax(x.flatten(2), backend="cuda")


@pytest.fixture
def x():
    return randn(1, 2, 512, 128)


def test_a_graph_can_capture_even_the_first_call(x):
    get_kernel.cache_clear()
    with capturing() as graph:
        results = both_kinds(x)
    x.normal_()
    graph.replay()
    assert_identical(results, both_kinds(x))


def test_a_side_stream_is_followed(x):
    expected, late = both_kinds(x), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**7)
        results = both_kinds(late.copy_(x))
    torch.cuda.synchronize()
    assert_identical(results, expected)


def test_a_new_thread(x, monkeypatch):
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
    both_kinds(x)  # leaves memory in the allocator, so that PyTorch need not give the thread a context
    with ThreadPoolExecutor(1) as pool:
        assert_identical(pool.submit(both_kinds, x).result(), both_kinds(x))


def test_a_gpu_that_is_not_current(x):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert_identical([result.to(x.device) for result in both_kinds(x.to("cuda:1"))], list(both_kinds(x)))


def test_compiling_ahead_launches_nothing(x):
    results = []
    compile_ahead(lambda: results.extend(both_kinds(x)))
    assert [bool(result.isnan().all()) for result in results] == [True, True]
