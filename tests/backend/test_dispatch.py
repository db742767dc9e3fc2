import copy
import os
import subprocess
import sys
import threading

import pytest
import torch

import tilegym
from tests.helpers import ON_GPU, randn
from tilegym import ops
from tilegym.backend import op as op_module
from tilegym.backend import selector


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    selector.load_built_in_backends()
    names, backends = set(op_module.registry), dict(selector.known_backends)
    for op in op_module.registry.values():
        for attribute in ("implementations", "ranking"):
            monkeypatch.setattr(op, attribute, copy.copy(getattr(op, attribute)))
    monkeypatch.setattr(selector, "_process_backend", "auto")
    monkeypatch.setattr(selector, "known_backends", backends)
    monkeypatch.setattr(op_module, "_warned", set())
    yield
    for name in set(op_module.registry) - names:
        del op_module.registry[name]


@pytest.fixture
def which():
    """An op that answers with the backend that served it. Only "a" refuses negative numbers."""

    @tilegym.dispatch("which", fallback_backend="b")
    def which(number=0):
        """Says who."""
        return "body"

    tilegym.register_impl("which", "a", declines=lambda number=0: "negative" if number < 0 else None)(
        lambda number=0: "a"
    )
    tilegym.register_impl("which", "b", declines=lambda number=0: "tiny" if number < -9 else None)(lambda number=0: "b")
    tilegym.register_impl("which", "c", declines=lambda number=0: "negative" if number < 0 else None)(
        lambda number=0: "c"
    )
    return which


def run_python(program, **environment):
    return subprocess.run([sys.executable, "-c", program], env=os.environ | environment, capture_output=True, text=True)


def test_the_wrapper_carries_the_op(which):
    assert (which.__name__, which.__doc__, which._tilegym_op_name) == ("which", "Says who.", "which")
    assert all(getattr(ops, name)._tilegym_op_name == name for name in ops.__all__)


def test_order_of_choice(which):
    assert which() == "b"
    tilegym.set_backend("a")
    assert which() == tilegym.get_current_backend() == "a"
    with tilegym.use_backend("c"):
        assert (which(), which(backend="b"), which(backend="auto")) == ("c", "b", "b")
    assert which() == "a"


def test_use_backend_is_per_thread_and_ends_on_an_error(which):
    seen = []
    with pytest.raises(ZeroDivisionError), tilegym.use_backend("a"):  # noqa: PT012
        thread = threading.Thread(target=lambda: seen.append(which()))
        thread.start()
        thread.join()
        raise ZeroDivisionError
    assert seen == [which()] == ["b"]


def test_a_named_backend_raises_its_reason(which):
    with pytest.raises(NotImplementedError, match="which: backend 'a' declines: negative"):
        which(-1, backend="a")
    with pytest.raises(NotImplementedError, match="no implementation of this op"):
        which(backend="pytorch")


def test_a_chosen_default_falls_back_with_one_warning(which, caplog):
    tilegym.set_backend("a")
    assert [which(-1), which(-1), which(-10)] == ["b", "b", "body"]
    assert [record.getMessage() for record in caplog.records] == [
        "which: backend 'a' declines (negative); falling back to 'b'"
    ]


def test_disable_fallback(which, monkeypatch):
    monkeypatch.setenv("DISABLE_FALLBACK", "1")
    assert which(-1) == "b"
    with tilegym.use_backend("a"):
        with pytest.raises(NotImplementedError, match=r"negative \(DISABLE_FALLBACK"):
            which(-1)
        monkeypatch.setenv("DISABLE_FALLBACK", "ture")
        with pytest.raises(ValueError, match="DISABLE_FALLBACK='ture'"):
            which(-1)


def test_listing(which, capsys):
    assert tilegym.get_available_backends_for_op("which") == ["a", "b", "c"]
    assert tilegym.has_backend_impl("rms_norm", "cutile")
    assert not tilegym.has_backend_impl("which", "cutile")
    assert not tilegym.has_backend_impl("nothing", "pytorch")
    assert {"a", "pytorch"} <= tilegym.get_available_backends()
    assert not tilegym.is_backend_available("d")
    assert tilegym.get_registry_info()["rope"]["cutile"] == "tilegym.kernels.shared.rope.rope"
    tilegym.print_registry_info()
    assert "tilegym.kernels.pytorch.moe.fused_moe" in capsys.readouterr().out
    with pytest.raises(ValueError, match="unknown backend 'd'"):
        tilegym.set_backend("d")


def test_a_plain_function_serves_a_built_in_op():
    tilegym.register_impl("rms_norm", "mine")(lambda input, normalized_shape, weight, eps, bias: input * weight)
    x, weight = randn(2, 4).requires_grad_(), randn(4)
    ops.rms_norm(x, None, weight, 0.1, backend="mine").sum().backward()
    assert torch.equal(x.grad[0], weight)
    with pytest.raises(NotImplementedError, match="does not take `offset`"):
        ops.rms_norm(x, None, weight, 0.1, offset=1.0, backend="mine")
    with pytest.raises(ValueError, match="weight: expected shape"):
        ops.rms_norm(x, None, weight[1:], 0.1, backend="mine")


def test_a_function_that_drops_the_gradient_is_caught():
    tilegym.register_impl("softmax", "mine")(lambda x, *, dim: x.detach().softmax(dim))
    with pytest.raises(RuntimeError, match="cut from the autograd graph"):
        ops.softmax(randn(3).requires_grad_(), backend="mine")


@pytest.mark.usefixtures("kernels")
def test_the_last_registration_wins_even_after_a_call():
    args = (randn(2, 64), (64,), randn(64), 1e-6)
    ops.rms_norm(*args, backend="cutile")
    tilegym.register_impl("rms_norm", "cutile")(lambda *args, **options: "replaced")
    assert ops.rms_norm(*args, backend="cutile") == "replaced"


@pytest.mark.usefixtures("kernels")
def test_explain_and_record_calls():
    x = randn(2, 256)
    assert tilegym.explain("softmax", x).backend == "cutile"
    explanation = tilegym.explain(ops.softmax, x.double(), backend="cutile")
    assert explanation.backend is None
    assert [c.backend for c in explanation.candidates] == ["cutile", "triton", "cuda", "tilecpp", "pytorch"]
    assert [c.accepts for c in explanation.candidates] == [False, False, False, False, True]
    assert "float64" in str(explanation)
    with tilegym.record_calls() as calls:
        for value in (x, x, x.double()):
            ops.rms_norm(value, None, value[0], 1e-6)
    assert calls == {("rms_norm", "cutile"): 2, ("rms_norm", "pytorch"): 1}
    with pytest.raises(ValueError, match="op: expected"):
        tilegym.explain("softmin", x)


@pytest.mark.usefixtures("kernels")
def test_torch_func_takes_the_reference():
    x = randn(3, 16, dtype=torch.float32)
    torch.testing.assert_close(torch.func.vmap(ops.softmax)(x), x.softmax(-1))
    torch.testing.assert_close(
        torch.func.jvp(ops.softmax, (x,), (x,)), torch.func.jvp(lambda x: x.softmax(-1), (x,), (x,))
    )


@pytest.mark.usefixtures("kernels")
def test_a_compiled_function_follows_the_chosen_backend():
    graphs, x = [], randn(2, 256)
    compiled = torch.compile(lambda x: ops.softmax(x), fullgraph=True, backend=lambda g, _: graphs.append(g.code) or g)
    for backend in ("cutile", "pytorch"):
        with tilegym.use_backend(backend):
            compiled(x)
    assert ["tilegym.softmax" in code for code in graphs] == [True, False]


def test_use_backend_inside_a_compiled_function():
    def function(x):
        with tilegym.use_backend("pytorch"):
            return ops.softmax(x)

    assert torch.compile(function, fullgraph=True, backend="eager")(torch.ones(2)).tolist() == [0.5, 0.5]


def test_auto_passes_over_a_backend_that_cannot_run_here(which):
    tilegym.register_impl("which", "cutile")(lambda: "cutile")
    assert which() == ("cutile" if ON_GPU else "b")


def test_cpu_tensors_take_the_reference():
    with pytest.raises(NotImplementedError, match="on cpu"):
        ops.softmax(torch.ones(2), backend="cutile")
    assert ops.softmax(torch.ones(2)).tolist() == [0.5, 0.5]


def test_import_is_light():
    program = (
        "import sys, torch; before = set(sys.modules); import tilegym\n"
        "print([m for m in set(sys.modules) - before if m.startswith(('cuda.tile', 'triton', 'transformers'))])\n"
        "print(torch.cuda.is_initialized())"
    )
    assert run_python(program).stdout.split() == ["[]", "False"]


def test_a_first_call_may_be_a_compiled_one():
    compiled = "torch.compile(tilegym.ops.softmax, fullgraph=True, backend='eager')"
    program = f"import torch, tilegym; print({compiled}(torch.ones(2)))"
    assert "0.5000" in run_python(program).stdout


@pytest.mark.parametrize("variable", ["TILEGYM_BACKEND", "CUTILE_TUTORIALS_BACKEND"])
def test_backend_from_the_environment(variable):
    program = "import torch, tilegym; print(tilegym.get_current_backend()); tilegym.ops.softmax(torch.ones(2))"
    result = run_python(program, **{variable: " trition "})
    assert result.stdout.strip() == "trition"
    assert f"unknown backend 'trition' (from {variable})" in result.stderr


def test_logging_and_the_autotune_switch(caplog, monkeypatch):
    for _ in range(2):
        tilegym.warn_once("only once", "test")
    assert [record.getMessage() for record in caplog.records] == ["[test] only once"]
    monkeypatch.setenv("TILEGYM_DISABLE_AUTOTUNE", " Yes ")
    assert tilegym.autotune.is_autotune_disabled()
    assert not tilegym.autotune.is_autotune_enabled()
