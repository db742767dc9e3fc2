"""Every name of NVIDIA's TileGym is at its path, is called as it is there, and answers to the dispatcher."""

import importlib
import inspect
import subprocess
import sys

import pytest
import torch

import tilegym
from tests.compat.declared import ACTIVATIONS, ADAPTERS, MOE, OPS, PATHS
from tests.compat.loops import operands
from tilegym import ops
from tilegym.backend import selector
from tilegym.backend.op import registry

FUNCTIONS = OPS | ADAPTERS | ACTIVATIONS | MOE

each_function = pytest.mark.parametrize("name", FUNCTIONS)


def positions(function):
    return [x for x in inspect.signature(function).parameters.values() if x.kind is x.POSITIONAL_OR_KEYWORD]


def refuses(name, keyword):
    """Whether a call with None for everything fails on that keyword, before it does on the values."""
    required = [x.name for x in positions(FUNCTIONS[name]) if x.default is x.empty]
    try:
        getattr(ops, name)(**dict.fromkeys([*required, keyword]))
    except (TypeError, ValueError, NotImplementedError) as error:
        return "unexpected keyword argument" in str(error)
    return False


@pytest.mark.parametrize(("path", "name"), [(path, name) for path, names in PATHS.items() for name in names])
def test_it_is_at_its_path_with_its_positions_and_defaults(path, name):
    ours, declared = positions(getattr(importlib.import_module(path), name)), positions(PATHS[path][name])
    for actual, wanted in zip(ours[: len(declared)], declared, strict=True):
        assert actual.name == wanted.name or (name, actual.name) in (("gelu", "input"), ("layer_norm_legacy", "input"))
        if wanted.default is not wanted.empty:
            assert actual.default is not actual.empty if wanted.default is ... else actual.default == wanted.default
    assert all(further.default is not further.empty for further in ours[len(declared) :])


@each_function
def test_it_takes_its_keywords_and_no_others(name):
    assert refuses(name, "no_such_option")
    assert [x for x in ("backend", *inspect.signature(FUNCTIONS[name]).parameters) if refuses(name, x)] == []


@each_function
def test_the_registry_answers_for_it(name):
    assert getattr(ops, name)._tilegym_op_name == name
    assert tilegym.has_backend_impl(name, "cutile")
    assert tilegym.has_backend_impl(name, "pytorch")
    assert not tilegym.has_backend_impl(name, "default")


def test_both_names_of_a_first_argument():
    x = torch.randn(3, 8)
    assert torch.equal(ops.gelu(x=x), ops.gelu(input=x))
    rest = {"normalized_shape": None, "weight": x[0], "bias": x[1], "eps": 0.1}
    assert torch.equal(ops.layer_norm_legacy(x=x, **rest), ops.layer_norm_legacy(input=x, **rest))


@pytest.mark.parametrize("op", [ops.chunk_gated_delta_rule, ops.recurrent_gated_delta_rule])
def test_the_delta_rules_take_the_extras_of_transformers(op):
    args = (*torch.randn(3, 1, 4, 2, 8), *torch.rand(2, 1, 4, 2))
    assert torch.equal(op(*args, cu_seqlens=None, use_cache=True, position_ids=torch.arange(4))[0], op(*args)[0])
    with pytest.raises(TypeError, match="cu_seqlens: expected None"):
        op(*args, cu_seqlens=torch.tensor([0, 2, 4]))


def test_a_users_function_serves_a_spelling_and_its_adapter(monkeypatch):
    monkeypatch.setattr(selector, "known_backends", dict(selector.known_backends))
    monkeypatch.setattr(registry["fmha"], "implementations", {})
    monkeypatch.setattr(registry["fmha"], "ranking", ())
    tilegym.register_impl("fmha", "mine")(lambda q, k, v, **given: given)
    args = operands(2, 2)
    assert ops.fmha(*args, kernel_configs=1, backend="mine") == {"kernel_configs": 1}
    with tilegym.use_backend("mine"):
        assert ops.fmha(*args) == {}
    assert tilegym.has_backend_impl("fmha_interface", "mine")
    assert ops.fmha_interface(*args, False, 0.5, "mine") == {"scaling": 0.5, "is_causal": False}
    with pytest.raises(TypeError, match="takes backend once"):
        ops.fmha_interface(*args, False, 0.5, "mine", backend="pytorch")


@pytest.mark.thorough
def test_the_paths_need_no_import_of_their_own():
    program = f"import tilegym; {', '.join(PATHS)}; from tilegym.ops.ops import *; {', '.join(OPS)}"
    subprocess.run([sys.executable, "-c", program], check=True)
