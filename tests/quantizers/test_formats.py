"""Each library's checkpoints, against that library's own dequantisation."""

import statistics
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import tilegym
from tests.generation.helpers import EVERYTHING, both, generate_fast, prompt
from tests.quantizers.checkpoints import FORMATS, dense_twin, dequantized, load, round_inputs_like
from tests.transformers.models import assert_same, tokens
from tilegym import ops
from tilegym.engine.runner import Runner
from tilegym.testing import relative_error
from tilegym.transformers.quantizers import libraries

each_format = pytest.mark.parametrize("name", FORMATS)


def stored_tensors(model):
    """With those that a tensor subclass or a quant_state holds."""
    found = {}
    for name, x in model.state_dict().items():
        inner = x.__tensor_flatten__()[0] if hasattr(x, "__tensor_flatten__") else ()
        found |= {f"{name}.{part}": getattr(x, part) for part in inner} or {name: x}
    return found


def assert_same_bytes(actual, expected):
    assert actual.keys() == expected.keys()
    for name, x in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (x.dtype, x.shape), name
        assert torch.equal(*(each.flatten().view(torch.uint8) for each in (actual[name], x))), name


def median_error(logits, expected):
    return statistics.median(map(relative_error, logits.flatten(0, 1), expected.flatten(0, 1)))


@each_format
def test_a_layer_is_read_as_its_library_dequantises_it(name):
    model = load(name)
    memory = {x.untyped_storage().data_ptr() for x in stored_tensors(model).values()}
    layers = [module for module in model.modules() if libraries.library_of(module)]
    assert layers
    for layer in layers:
        stored, theirs = libraries.read(layer, is_thorough=True), dequantized(layer)
        parts = [stored] if "weight" in theirs else [stored.gate_up, stored.down]
        for part, expected in zip(parts, theirs.values(), strict=True):
            actual = ops.dequantize(part.weight, torch.float64, backend="pytorch")
            assert relative_error(actual.mT if name == "mxfp4" else actual, expected) < 2e-7
            assert {x.untyped_storage().data_ptr() for x in (part.weight.codes, part.weight.scales)} <= memory


@each_format
def test_a_patched_model_runs_packed_and_saves_what_it_did(name, tmp_path, reference):
    model = load(name)
    twin, before, ids = dense_twin(model), {k: x.clone() for k, x in stored_tensors(model).items()}, tokens(2, 7)
    model.save_pretrained(tmp_path / "stock", save_original_format=False)
    row = tilegym.report(tilegym.patch(model))["quantized"]
    assert (row.swapped > 0, row.left_alone, row.notes) == (True, 0, ())
    with torch.no_grad(), tilegym.record_calls() as calls:
        assert_same(model(ids).logits, twin(ids).logits)
    assert any("quantize" in op for op, _ in calls)  # on a GPU, the reference is `dequantize` and a dense product
    both(twin, model, **prompt(3, 6), max_new_tokens=3)
    assert_same_bytes(stored_tensors(model), before)
    model.save_pretrained(tmp_path / "patched", save_original_format=False)
    stock, patched = (tmp_path / folder for folder in ("stock", "patched"))
    assert_same_bytes(load_file(patched / "model.safetensors"), load_file(stock / "model.safetensors"))
    assert (patched / "config.json").read_text() == (stock / "config.json").read_text()


@pytest.mark.parametrize("name", ["nf4-double", "mxfp4"])
def test_drafts_are_checked_on_the_packed_weights(name, reference):
    twin = dense_twin(model := load(name))
    twin.generation_config.update(num_assistant_tokens=3, num_assistant_tokens_schedule="constant")
    expected = twin.generate(**(given := {**prompt(3, 6), "max_new_tokens": 9}))
    with mock.patch.object(Runner, "check", autospec=True, side_effect=Runner.check) as check:
        assert generate_fast(tilegym.patch(model), **given, assistant_model=twin).tolist() == expected.tolist()
    assert check.call_count == 2


@pytest.mark.parametrize("rows", [pytest.param(1, marks=pytest.mark.thorough), 3])
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in ("nf4-double", "mxfp4") else pytest.mark.thorough) for x in FORMATS]
)
def test_the_kernels_in_bf16(name, rows, kernels):
    model = load(name, dtype=torch.bfloat16)
    exact, rounded = dense_twin(model, torch.float32), dense_twin(model, torch.bfloat16)
    round_inputs_like(model, exact, rounded)
    with tilegym.record_calls() as calls:
        output = generate_fast(tilegym.patch(model), **prompt(*[5] * rows), max_new_tokens=3, **EVERYTHING)
    assert {backend for op, backend in calls if op.startswith("quantized")} in (
        {"cutile"},
        {"cuda"},
        {"cutile", "cuda"},
    )
    expected, theirs = (twin(output.sequences).logits[:, 4:-1] for twin in (exact, rounded))
    # Where a router nearly ties, any rounding may choose another expert for that token.
    error = median_error if name in ("mxfp4", "block-fp8-experts") else relative_error
    assert error(torch.stack(output.logits, 1), expected) < 2 * error(theirs, expected)


@pytest.mark.parametrize("family", ["phi3", "deepseek_v2", "qwen3_5_text", "gemma4_text", "qwen2_moe"])
def test_families_that_use_their_projections_in_other_ways(family, reference):
    model = load("nf4-double", family)
    both(dense_twin(model), tilegym.patch(model), **prompt(3, 6), max_new_tokens=3)
