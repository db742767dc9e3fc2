"""The rows on quantised checkpoints and adapters, with tiny models."""

from unittest import mock

import pytest
import torch
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import tilegym
from tests.helpers import DEVICE, dev_module
from tilegym.bench import generation, models, training
from tilegym.bench.checkpoints import Checkpoint
from tilegym.bench.contest import Baseline
from tilegym.bench.peers import peers_of
from tilegym.cases import quantized
from tilegym.cases.models import SHAPES
from tilegym.testing.accuracy import exact_result, relative_error

pytestmark = pytest.mark.usefixtures("kernels")

TINY = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 256, "vocab_size": 64, "head_dim": 32}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 4}
LIBRARIES = {"int4": "compressed_tensors", "fp8": "compressed_tensors", "nf4": "bitsandbytes"}


@pytest.fixture(autouse=True)
def _tiny(monkeypatch):
    for name in ("Qwen2-7B", "Qwen2.5-1.5B", "Gemma2-2B", "gpt-oss-20b"):
        monkeypatch.setitem(SHAPES, name, SHAPES[name] | TINY | {"num_local_experts": 8})
    monkeypatch.setattr(generation, "NEW_TOKENS", 3)
    monkeypatch.setattr(generation, "_CHECKED_EVERY", 1)
    monkeypatch.setattr(models, "PREFILL_TOKENS", (2, 40))
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", mock.Mock())  # it widens them on a CPU


def needs_library(format_name):
    if format_name in LIBRARIES:
        dev_module(LIBRARIES[format_name])


@pytest.mark.parametrize("row", [row for row, work in generation.ROWS.items() if work.format or work.lora_rank])
def test_a_generation_row_passes_its_model_and_fails_another(row, monkeypatch):
    work = generation.ROWS[row]
    needs_library(work.format)
    small = generation.Work(**vars(work) | {"batch": min(work.batch, 2), "prompt": 5})
    monkeypatch.setitem(generation.ROWS, row, small)
    contest = generation.generation_contest(row)
    assert contest.fault_of(contest.result_of(contest.ours)) is None
    assert contest.fault_of(generation.generation_contest(row).pytorch)
    if work.lora_rank:
        assert contest.fault_of(contest.result_of(contest.peers["no adapter"]().function))
    if work.peers and work.format != "nf4":  # on some CPUs, bitsandbytes repacks the weights that both share
        assert contest.fault_of(contest.result_of(contest.peers["stock"]())) is None
    assert contest.fault_of(contest.result_of(contest.ours)) is None


@pytest.mark.parametrize("row", [row for row, job in training.ROWS.items() if job.lora_rank])
def test_a_lora_row_passes_its_model_and_fails_another(row, monkeypatch):
    needs_library(training.ROWS[row].format_name)
    monkeypatch.setitem(training.ROWS, row, training.ROWS[row]._replace(length=12))
    monkeypatch.setattr(training, "load_model", lambda name, _: models.load_model(name, torch.bfloat16))
    contest = training.training_contest(row)
    assert contest.fault_of(contest.result_of(contest.ours)) is None
    assert contest.fault_of(training.training_contest(row).pytorch)


@pytest.mark.parametrize("row", models.PREFILL_ROWS)
def test_a_prefill_row_passes_its_model(row):
    needs_library(models.PREFILL_ROWS[row])
    contest = models.prefill_contest(row)
    assert contest.fault_of(contest.result_of(contest.ours)) is None
    assert row == models.PREFILL_ROW or isinstance(contest.peers["bf16"](), Baseline)


@pytest.mark.parametrize(("format_name", "bits"), [("int4", 4.125), ("nf4", 4.127), ("fp8-blocks", 8)])
def test_a_step_reads_packed_bytes(format_name, bits):
    needs_library(format_name)
    config = models.load_config("Qwen2-7B", hidden_size=512, intermediate_size=2048, head_dim=128)
    model = tilegym.patch(Checkpoint(config, format_name, str(DEVICE)).load())
    packed = 4 * 512 * 512 + 3 * 512 * 2048
    assert generation.step_bytes(model, 1, 0) == pytest.approx(packed * bits / 8 + 2 * 64 * 512, rel=0.01)
    assert model.lm_head.weight.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("format_name", "peer"), [("nf4", "bitsandbytes"), pytest.param("int4", "int4pack", marks=pytest.mark.gpu)]
)
def test_a_peer_multiplies_by_each_weight_that_it_is_given(format_name, peer):
    if peer == "bitsandbytes":
        dev_module(peer)
    case = quantized.product(format_name, 2, 128, 256)
    product = peers_of(case)[peer]()
    for _ in range(2):
        with torch.device(DEVICE):
            args = case.make()
        assert relative_error(product(*args), exact_result(case.call, *args)) < 0.01
