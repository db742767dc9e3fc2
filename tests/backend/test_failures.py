"""Under "auto", a kernel that does not compile costs one warning, and the next backend serves."""

import contextlib

import cuda.tile as ct
import pytest
import torch
import triton
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tilegym
from tests.calls import PURE, TRAINABLE, call_of, training_call_of
from tests.generation.helpers import both
from tests.helpers import ON_GPU, keep_off_the_gpu, randn
from tests.transformers.models import assert_same_gradients, stock_and_patched, tokens
from tilegym import ops
from tilegym.backend import failures, has_backend_impl
from tilegym.backend.op import Op, get_op
from tilegym.backend.plans import forget_plans
from tilegym.kernels.cutile import launch as cutile_launch
from tilegym.kernels.triton import launch as triton_launch
from tilegym.testing import emulator, interpreter, relative_error
from tilegym.testing.accuracy import as_tuple


@pytest.fixture(autouse=True)
def _both_languages(monkeypatch):
    """With no table, and no call left to PyTorch for its speed, "auto" asks cuTile, Triton and PyTorch in turn."""
    monkeypatch.setattr(Op, "_fastest", Op.by_rule)
    keep_off_the_gpu("cuda", monkeypatch)
    for name in TRAINABLE:
        for backend in tilegym.get_available_backends_for_op(name):
            monkeypatch.setattr(get_op(name).implementations[backend], "defers", None)
    launchers = {"cutile": emulator.emulate_launch, "triton": interpreter.interpret_launch}
    with contextlib.nullcontext() if ON_GPU else emulator.standing_in(emulator.H100, **launchers):
        yield
    failures.failed.clear()
    forget_plans()


@pytest.fixture
def spoil_cutile(monkeypatch):
    """From its call on, cuTile's compiler refuses every kernel. Returns the list of attempts."""

    def spoil(error=None):
        attempts = []

        def refuse(*_):
            attempts.append(1)
            raise error or ct.TileInternalError("failed to compile Tile IR program\nand more")

        monkeypatch.setattr(cutile_launch, "_launch", refuse)
        forget_plans()
        return attempts

    return spoil


def assert_alike(actual, expected):
    for ours, right in zip(actual, expected, strict=True):
        assert relative_error(ours, right) < 0.02


def test_the_next_backend_serves_after_one_warning(spoil_cutile, monkeypatch, caplog):
    x, attempts = randn(4, 256), spoil_cutile()
    for _ in range(3):
        assert_alike([ops.softmax(x)], [x.softmax(-1)])
    assert (len(attempts), len(caplog.records)) == (1, 1)
    assert "softmax: the 'cutile' kernel did not compile" in caplog.text
    assert tilegym.explain(ops.softmax, x).backend == "triton"
    assert "failed to compile Tile IR program" in str(tilegym.explain(ops.softmax, x))

    def refuse(*_):
        raise triton.OutOfResources(2, 1, "shared memory")

    monkeypatch.setattr(triton_launch.Kernel, "launch", refuse)
    assert_alike([ops.softmax(x)], [x.softmax(-1)])
    assert len(caplog.records) == 2


@pytest.mark.parametrize("how", ["backend=", "use_backend", "DISABLE_FALLBACK", "another error"])
def test_the_error_is_raised_where_no_other_backend_is_wanted(how, spoil_cutile, monkeypatch):
    spoil_cutile(torch.OutOfMemoryError() if how == "another error" else None)
    monkeypatch.setenv("DISABLE_FALLBACK", str(how == "DISABLE_FALLBACK"))
    with pytest.raises((ct.TileError, torch.OutOfMemoryError)):  # noqa: SIM117
        with tilegym.use_backend("cutile" if how == "use_backend" else "auto"):
            ops.softmax(randn(4, 256), backend="cutile" if how == "backend=" else None)
    assert not failures.failed


@pytest.mark.parametrize(
    ("name", "when"),
    [(name, "forward") for name in TRAINABLE]
    + [(name, "backward") for name in TRAINABLE if has_backend_impl(name, "triton")],
)
def test_training(name, when, spoil_cutile):
    op, args, kwargs, leaves = training_call_of(name, 14)

    def gradients(spoil, **backend):
        results = as_tuple(op(*args, **kwargs, **backend))
        spoil()
        torch.manual_seed(1)
        return torch.autograd.grad(results, leaves, [randn(*x.shape or (1,)).view(x.shape).to(x) for x in results])

    expected = gradients(lambda: None, backend="cutile")
    if when == "forward":
        spoil_cutile()
    assert_alike(gradients(spoil_cutile), expected)
    assert failures.failed


@pytest.mark.parametrize("tokens", [36, 39, 48, 51])  # 12, 13, 16 and 17 rows per expert
def test_either_language_reads_the_experts_products(tokens, spoil_cutile):
    op, (x, *rest), _ = call_of("fused_moe", tokens)
    result, incoming = op(x.requires_grad_(), *rest), torch.randn_like(x)
    expected = torch.autograd.grad(result, x, incoming, retain_graph=True)
    spoil_cutile()
    assert_alike(torch.autograd.grad(result, x, incoming), expected)


def test_experts_with_options_never_move_to_a_backend_that_lacks_them(spoil_cutile):
    op, (x, *rest), _ = call_of("fused_moe", 5)
    result = op(x.requires_grad_(), *rest, limit=0.1)
    spoil_cutile()
    with pytest.raises(ct.TileError):
        result.sum().backward()
    assert torch.equal(op(x, *rest, limit=0.1), op(x, *rest, limit=0.1, backend="pytorch"))


def test_a_backward_kernel_that_no_other_backend_has_is_avoided_from_then_on(spoil_cutile):
    op, args, kwargs, _ = training_call_of("geglu")
    result = op(*args, **kwargs)
    spoil_cutile()
    with pytest.raises(ct.TileError):
        result.sum().backward()
    assert tilegym.explain(op, *args, **kwargs).backend == "pytorch"


# The reference of the one left out uses torch.func, which cannot run beneath a dispatch mode.
@pytest.mark.parametrize("name", [name for name in PURE if name != "mamba2_chunk_backward"])
def test_a_traced_call_keeps_the_strides_that_it_promised(name, spoil_cutile):
    op, args, kwargs = call_of(name, 14)
    expected = as_tuple(op(*args, **kwargs, backend="cutile"))
    spoil_cutile()
    with FlopCounterMode(display=False):
        actual = as_tuple(op(*args, **kwargs))
    assert [(x.shape, x.stride(), x.dtype) for x in actual] == [(x.shape, x.stride(), x.dtype) for x in expected]
    assert relative_error(actual[0].double(), expected[0].double()) < 0.05
    assert failures.failed


def test_a_patched_model_trains_and_generates(spoil_cutile):
    (stock, patched), ids = stock_and_patched("llama"), tokens(1, 5)
    spoil_cutile()
    for model in (stock, patched):
        model.train()(ids, labels=ids).loss.backward()
    assert_same_gradients(patched, stock)
    both(stock.eval(), patched.eval(), input_ids=ids, max_new_tokens=3)


def test_a_compiled_graph(spoil_cutile):
    q = randn(1, 2, 20, 32).requires_grad_()

    def attend(q, backend=None):
        return (
            ops.attention(ops.gelu(q, backend=backend), q, q, causal=True, backend=backend).transpose(1, 2).flatten(2)
        )

    expected = attend(q, "cutile")
    expected = expected, *torch.autograd.grad(expected.square().sum(), q)
    spoil_cutile()
    torch.compiler.reset()
    actual = torch.compile(attend, backend="aot_eager", fullgraph=True)(q)
    assert_alike((actual, *torch.autograd.grad(actual.square().sum(), q)), expected)


@pytest.mark.parametrize(("forward", "backward"), [("pytorch", "auto"), ("auto", "pytorch")])
def test_a_checkpoint_is_recomputed_on_the_backends_of_its_first_pass(forward, backward):
    x, served = randn(4, 256).requires_grad_(), []

    def block(x):
        with tilegym.use_backend("triton"):
            x = ops.rms_norm(x, None, None, 1e-6)
        served.append(tilegym.get_current_backend())
        return ops.softmax(ops.gated_activation(x, x)).square().sum()

    with tilegym.use_backend(forward):
        expected, loss = torch.autograd.grad(block(x), x), checkpoint(block, x, use_reentrant=False)
    with tilegym.use_backend(backward):
        assert torch.equal(*torch.autograd.grad(loss, x), *expected)
    assert served == [forward] * 3
