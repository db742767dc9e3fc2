"""The commands that read a model's config."""

import importlib.util
import json
import re

import pytest

from tilegym.cli import main

LLAMA = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}


@pytest.mark.parametrize("command", ["info", "tune --model", "precompile"])
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"hidden_size": "64"}, "'hidden_size'"),
        ({"hidden_act": "swiglu"}, "'swiglu'"),
        ({"dtype": "bf16"}, "'bf16'"),
        ({"num_attention_heads": 5}, "not a multiple"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "'factor'"),
    ],
)
def test_a_bad_setting_is_named(command, settings, cause, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | settings))
    assert main([*command.split(), str(tmp_path)]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("command", ["info", "tune --model", "precompile", "precompile --tilecpp sm_90"])
def test_a_folder_that_holds_no_model_is_named(command, tmp_path, capsys):
    def error(path):
        assert main([*command.split(), str(path)]) == 2
        return capsys.readouterr().err

    assert "no such folder" in error(tmp_path / "missing")
    assert "no such folder" in error("")
    assert "has no config.json" in error(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    assert "name its base model" in error(tmp_path)


def test_a_package_that_a_tower_needs_is_named(tmp_path, capsys):
    if importlib.util.find_spec("timm"):
        pytest.skip("timm is installed")
    (tmp_path / "config.json").write_text('{"model_type": "gemma3n"}')
    assert main(["info", str(tmp_path)]) == 2
    assert re.search(r"requires the \w+ library", capsys.readouterr().err)


@pytest.mark.parametrize("quantization", [{}, {"quantization_config": {"quant_method": "bitsandbytes"}}])
def test_it_says_that_it_leaves_out_quantisation(quantization, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | quantization))
    assert main(["info", str(tmp_path)]) == 0
    assert ("is quantised" in capsys.readouterr().err) == bool(quantization)


@pytest.mark.parametrize("value", ["0", "1.5", "many"])
def test_a_bad_number_is_named(value, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["precompile", "Qwen2-7B", "--batch", value])
    assert f"expected a positive integer, got '{value}'" in capsys.readouterr().err
