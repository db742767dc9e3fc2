"""Real weights through the kernels, and the programs in `modeling/`."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import tilegym
from tests.helpers import DEVICE, ON_GPU, dev_module
from tests.transformers.models import on_kernels_alone
from tilegym.bench.models import load_config, load_model
from tilegym.cases.models import SHAPES
from tilegym.testing import assert_close, relative_error

MODELING = Path(__file__).parents[1] / "modeling"
OTHER_RUNS = ("gemma2", "qwen3_moe", "qwen3_5_text", "lora")


def run(program, *arguments):
    command = [sys.executable, MODELING / program, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.usefixtures("kernels")
def test_real_weights_on_the_kernels(smol):
    tokenizer, model = smol
    prompt = tokenizer("The capital of France is", return_tensors="pt").to(DEVICE)
    expected = model.float()(**prompt).logits
    with on_kernels_alone():
        logits = tilegym.patch(model)(**prompt).logits
    assert relative_error(logits, expected) < 1e-4
    assert tokenizer.decode(logits[0, -1].argmax()) == " Paris"


@pytest.mark.usefixtures("smol")
def test_demo():
    output = run("demo.py", "--prompt", "What is the capital of France?", "--tokens", "10")
    assert "Paris" in output
    assert f"attention on {'cutile' if ON_GPU else 'pytorch'}" in output
    assert "tokens/s patched" in output


@pytest.mark.usefixtures("smol")
def test_generate_and_profile():
    assert run("generate.py", "--prompt", "Count to five.", "--tokens", "4").strip()
    assert "Decode step" in run("profile_kernels.py", "--length", "8")
    assert "fused_linear_cross_entropy on" in run("profile_kernels.py", "--length", "8", "--train")


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("Qwen2-7B", 7.62),
        ("Gemma2-2B", 2.61),
        ("Qwen2.5-0.5B", 0.494),
        ("Qwen2.5-1.5B", 1.54),
        ("Gemma2-9B", 9.24),
        ("Qwen3-30B-A3B", 30.5),
        ("Gemma3-12B", 11.8),
        ("GLM-4-9B", 9.4),
        ("Qwen3.5-35B-A3B", 34.7),
        ("Qwen2.5-VL-3B", 3.75),
        ("Qwen2.5-VL-7B", 8.29),
    ],
)
def test_shapes_have_the_real_models_sizes(name, billions):
    loader = transformers.AutoModelForImageTextToText if "VL" in name else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = loader.from_config(load_config(name))
    assert model.num_parameters() / 1e9 == pytest.approx(billions, rel=0.005)


@pytest.mark.large
@pytest.mark.parametrize(("name", "length"), [("Qwen2-7B", 700), ("Gemma2-9B", 4300), ("Qwen3-30B-A3B", 700)])
def test_two_layers_of_real_shapes(name, length, monkeypatch):
    monkeypatch.setitem(SHAPES[name], "num_hidden_layers", 2)
    model = load_model(name)
    tokens = torch.randint(1000, (1, length), device="cuda")

    @torch.no_grad()
    def logits():
        cache = transformers.DynamicCache(config=model.config)
        parts = [model(part, past_key_values=cache, logits_to_keep=256).logits for part in tokens.split(length - 1, 1)]
        return torch.cat(parts, 1)

    stock = logits()
    with on_kernels_alone():
        tilegym.patch(model)
        patched = logits()
    tilegym.unpatch(model).float().set_experts_implementation("eager")
    assert_close(patched, logits(), pytorch=stock)


def test_finetune_learns_a_text_and_saves_the_model(smol, tmp_path):
    text, output = tmp_path / "notes.txt", tmp_path / "tuned"
    text.write_bytes("Tiles turn, señor.\r\n".encode("utf-8-sig") + "Tiles turn, señor.\r\n".encode() * 30)
    sizes = ("--steps", "5", "--batch", "1", "--length", "24", "--learning-rate", "2e-4")
    losses = re.findall(
        r"loss (\S+)", run("finetune.py", "--text", text, "--output", output, *sizes).split("step", 1)[1]
    )
    assert float(losses[-1]) < float(losses[0]) / 2
    assert not torch.equal(load_model(str(output)).lm_head.weight, smol[1].lm_head.weight)


def test_qlora_learns_a_text_and_saves_the_adapter(smol, tmp_path):
    (text := tmp_path / "notes.txt").write_text("Tiles turn, and warps wait.\n" * 30)
    sizes = ("--steps", "5", "--batch", "1", "--length", "24", "--learning-rate", "2e-3")
    output = run("qlora.py", "--text", text, "--output", tmp_path / "adapter", *sizes)
    losses = re.findall(r"loss (\S+)", output.split("step", 1)[1])
    assert float(losses[-1]) < float(losses[0]) / 2
    adapted = dev_module("peft").PeftModel.from_pretrained(smol[1], tmp_path / "adapter")
    assert adapted.get_base_model().model.layers[0].mlp.down_proj.lora_B["default"].weight.any()


@pytest.mark.parametrize(("content", "cause"), [(b"short", "fewer than one row"), ("text".encode("utf-16"), "utf-8")])
def test_finetune_names_what_is_wrong_with_a_text(content, cause, tmp_path, capfd):
    (text := tmp_path / "notes.txt").write_bytes(content)
    with pytest.raises(subprocess.CalledProcessError):
        run("finetune.py", "Qwen2.5-0.5B", "--text", text)
    assert re.search(rf"notes\.txt: .*{cause}", capfd.readouterr().err)


@pytest.mark.parametrize(
    "family",
    ["qwen2", "qlora", *(pytest.param(x, marks=pytest.mark.thorough) for x in OTHER_RUNS)],
)
def test_convergence(family, tmp_path):
    """The whole check on a GPU, and its first steps on the CPU."""
    sizes = () if ON_GPU else ("--steps", "12", "--batch", "2")
    output = run("convergence.py", "--family", family, "--plot", tmp_path / "curves.png", *sizes)
    stock, backend = re.search(r"stock (\S+), patched \S+ on (\w+);", output).groups()
    assert float(stock) < (2.5 if ON_GPU else 5.2)  # 5.55 is a blind guess
    assert backend == ("cutile" if ON_GPU else "pytorch")
    assert (tmp_path / "curves.png").stat().st_size > 5000


def test_convergence_names_a_missing_package_before_it_trains(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(MODELING)
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    monkeypatch.setattr(sys, "argv", ["convergence.py", "--steps", "1", "--plot", str(tmp_path / "curves.png")])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(MODELING / "convergence.py"), run_name="__main__")
    printed = capsys.readouterr()
    assert (printed.out, "qlora needs `pip install bitsandbytes`" in printed.err) == ("", True)


def test_grpo_fails_if_the_reward_does_not_rise(smol, tmp_path, capfd):
    """Answers of three tokens from random weights cannot come much nearer to eight words."""
    dev_module("trl")
    config = transformers.LlamaConfig(
        vocab_size=len(smol[0]), hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    for part in (transformers.LlamaForCausalLM(config), smol[0]):
        part.save_pretrained(tmp_path)
    with pytest.raises(subprocess.CalledProcessError) as failure:
        run("grpo.py", tmp_path, "--steps", "2", "--prompts", "2", "--answers", "4", "--tokens", "3")
    assert failure.value.returncode == 1
    assert len(re.findall(r"step +\d +reward 0\.\d+", failure.value.stdout)) == 2
    assert "ran on the engine" in failure.value.stdout
    assert "should have risen" in capfd.readouterr().err


@pytest.mark.gpu
@pytest.mark.usefixtures("smol")
def test_grpo_raises_the_reward():
    dev_module("trl")
    assert "ran on the engine" in run("grpo.py")
