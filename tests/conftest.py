"""The suite runs the kernels on the GPU if there is one, and otherwise through the emulators.

`tests/ops` and `tests/gradients` are the contract, which every kernel backend passes. Elsewhere the kernels are
cuTile's, unless a `kernel_backends` mark names others.
"""

import collections
import contextlib
import gc
import os
import sys
import tempfile
from unittest import mock

import pytest
import torch
import transformers

from tests import helpers, share
from tests.helpers import ON_GPU
from tilegym import ops, testing
from tilegym.backend import assert_backend_available, failures, has_backend_impl
from tilegym.backend.op import Op, registry
from tilegym.backend.plans import forget_plans
from tilegym.backend.selector import load_built_in_backends
from tilegym.bench.models import load_model
from tilegym.kernels.shared import defers
from tilegym.testing import cards

KERNEL_BACKENDS = ("cutile", "triton", "cuda")
CUDA_SERVES = ("test_softmax", "test_loss", "test_attention", "test_every_op", "test_large", "test_random_calls")
TILECPP_SERVES = ("test_softmax", "test_rms_norm", "test_rope", "test_gemm", "test_attention", "test_moe")  # in ops

if ON_GPU:
    assert_backend_available("cutile")  # a GPU that cannot run the kernels must not pass as one that did
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    # The workers fill the cores, so more threads in a program that a test starts, or in Inductor, would only wait.
    os.environ |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
# With AMX, torch's bf16 product on the CPU reads one element past a row of odd length, where these tests put NaN.
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX512_CORE_BF16"
sys.modules["fla"] = None  # where it is installed, a stock Qwen3.5 would run on it, in TF32
_own_cache = tempfile.TemporaryDirectory()
os.environ["TILEGYM_CACHE_DIR"] = _own_cache.name


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the slowest builds and interpreted cases")
    parser.addoption("--share-seed", type=int, help="picks Triton's interpreted cases (default: from the source)")
    parser.addoption("--histories", type=int, default=12, help="random sequences of what people do to a model")
    parser.addoption("--examples", type=int, default=4, help="random calls for each op and backend")
    parser.addoption("--transformers", metavar="VERSION", help="refuse to run on any other")
    others = [f"sm_{arch}" for arch in cards.OTHER_ARCHS]
    parser.addoption("--rules-of", choices=others, help="take that card's tiles, and overlap no launches")


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        config.option.share_seed = config.workerinput["share_seed"]
    elif config.option.share_seed is None:
        config.option.share_seed = share.seed_of_source()
    if card := config.getoption("--rules-of"):
        forced = contextlib.ExitStack()
        forced.enter_context(cards.rules_of(int(card.removeprefix("sm_"))))
        config.add_cleanup(forced.close)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["share_seed"] = node.config.option.share_seed


def pytest_terminal_summary(terminalreporter, config):
    """Not in the header, which -q hides."""
    if not (ON_GPU or config.getoption("--thorough")):
        terminalreporter.write_line(f"Triton's interpreted cases: --share-seed {config.option.share_seed}")


def pytest_report_header(config):
    return [f"rules forced: {card}"] if (card := config.getoption("--rules-of")) else []


def pytest_sessionstart(session):
    if (wanted := session.config.getoption("--transformers")) not in (None, transformers.__version__):
        raise pytest.UsageError(f"expected transformers {wanted}, and {transformers.__version__} was imported")


def pytest_generate_tests(metafunc):
    if "history" in metafunc.fixturenames:
        metafunc.parametrize("history", range(metafunc.config.getoption("--histories")))
    mark, path = metafunc.definition.get_closest_marker("kernel_backends"), metafunc.definition.path
    if "kernel_backend" in metafunc.fixturenames and (mark or path.parent.name in ("ops", "gradients", "stress")):
        has_cuda = helpers.on_hopper() and path.stem in CUDA_SERVES
        has_tilecpp = ON_GPU and path.parent.name == "ops" and path.stem in (*TILECPP_SERVES, "test_every_op")
        usual = KERNEL_BACKENDS[: 2 + has_cuda] + ("tilecpp",) * has_tilecpp
        metafunc.parametrize("kernel_backend", mark.args if mark else usual, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if not (_repeats_the_reference(item) or _has_no_kernel(item))]
    if not (ON_GPU or config.getoption("--thorough")):
        for item in _left_to_a_thorough_run(items, config.option.share_seed):
            item.add_marker(pytest.mark.skip(reason="needs --thorough"))
    for item in items:
        if item.get_closest_marker("large"):
            item.add_marker(pytest.mark.xdist_group("large"))
        if not ON_GPU and (item.get_closest_marker("gpu") or item.get_closest_marker("large")):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _repeats_the_reference(item):
    chosen = _parameters(item)
    return chosen.get("backend") == "pytorch" and chosen.get("kernel_backend", "cutile") != "cutile"


def _has_no_kernel(item):
    """Only cuTile has every op."""
    chosen = _parameters(item)
    name, backend = chosen.get("name"), chosen.get("kernel_backend", "cutile")
    return backend != "cutile" and name in ops.__all__ and not has_backend_impl(name, backend)


def _left_to_a_thorough_run(items, seed):
    """What is marked so. And Triton's interpreter is slow, so it gets a share of each test's cases."""
    interpreted = collections.defaultdict(list)
    for item in items:
        chosen, mark = _parameters(item), item.get_closest_marker("thorough")
        if mark and (not mark.args or {chosen.get("backend"), chosen.get("kernel_backend")} & set(mark.args)):
            yield item
        elif chosen.get("kernel_backend") == "triton" and "training" in item.fixturenames:
            interpreted[item.function].append(item)
    for cases in interpreted.values():
        yield from share.left_out(cases, seed)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """`cuda` has to get right the calls that it serves, and to decline the others. Older cards decline float8."""
    try:
        return (yield)
    except NotImplementedError as refusal:
        if helpers.under_test() == "tilecpp" and "backend 'tilecpp' declines" in str(refusal):
            pytest.skip(str(refusal))  # tests/tilecpp_backend has the calls that it must serve
        is_declined_by_cuda = helpers.under_test() == "cuda" and "backend 'cuda' declines" in str(refusal)
        lacks_float8 = helpers.gpu_under_test().arch < 90 and "float8 needs Hopper" in str(refusal)
        if not (lacks_float8 or (is_declined_by_cuda and not _must_be_served_by_cuda(item))):
            raise
        pytest.skip(str(refusal))


def _must_be_served_by_cuda(item):
    """A mark holds for all of a test's cases, or with keywords for those whose parameters are among these values."""
    chosen, marks = _parameters(item), item.iter_markers("served_by_cuda")
    return any(all(chosen[name] in values for name, values in mark.kwargs.items()) for mark in marks)


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    forget_plans()
    yield
    if state := sys.modules.get("accelerate.state"):  # a trainer sets the precision for the whole process
        state.AcceleratorState._reset_state(True)
    uncompiled = [failures.failed.popitem() for _ in range(len(failures.failed))]
    assert not uncompiled, "a kernel did not compile, so another backend was tested"
    if ON_GPU and "PYTEST_XDIST_WORKER" in os.environ:
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)  # after a fault on the device every later test would fail, so xdist is made to start anew
    if ON_GPU and torch.cuda.memory_reserved() > 2**29:  # the workers share one GPU
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture
def kernel_backend(request, monkeypatch):
    """The one kernel backend that can run, so that "auto" has no other to choose."""
    name = getattr(request, "param", "cutile")
    monkeypatch.setattr(helpers, "KERNEL_BACKEND", name)
    for other in set(KERNEL_BACKENDS) - {name}:
        helpers.keep_off_the_gpu(other, monkeypatch)
    return name


@pytest.fixture
def backend(request, kernel_backend):
    return kernel_backend if request.param == "kernels" else request.param


@pytest.fixture
def training(kernel_backend):
    """The backend under test works on DEVICE, and unwritten memory is NaN."""
    with testing.poisoned_allocations() if ON_GPU else testing.emulate(kernel_backend):
        yield


@pytest.fixture
def kernels(training):
    """The same, with no gradients."""
    with torch.no_grad():
        yield


@pytest.fixture
def as_if_timed(monkeypatch):
    """On any card, "auto" takes the large products and plain attention that it takes on Hopper."""
    monkeypatch.setattr(defers, "MEASURED_ARCH", helpers.gpu_under_test().arch)


@pytest.fixture
def only_plans(caplog):
    """A block in which an op, or a training op, fails the test if it goes the whole way. The log says why."""
    caplog.set_level("DEBUG", "tilegym")
    load_built_in_backends()  # else a process's first call does, which forgets its plan

    @contextlib.contextmanager
    def block():
        training_ops = {each for op in registry.values() if op.training for each in op.training.ops}
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(Op, "select", lambda op, *_: pytest.fail(f"{op.name} has no plan")))
            for each in training_ops:
                stack.enter_context(mock.patch.object(each, "launchers", {}))
            yield

    return block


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
