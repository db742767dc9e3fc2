"""`tilegym run`, in real processes."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch
import transformers

import tilegym
from tests.transformers.models import tiny_config
from tilegym.cli import main
from tilegym.transformers import loading, parts

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it tests exec and signals")

ROOT, PROGRAM = Path(__file__).parents[2], str(Path(__file__).with_name("run_program.py"))
RUN = [sys.executable, "-m", "tilegym", "run"]
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", str(ROOT))])}


def run(*words, environment=ENVIRONMENT, status=0, **options):
    done = subprocess.run([*RUN, *map(str, words)], env=environment, capture_output=True, text=True, **options)
    assert done.returncode == status, done.stderr
    return done


def shown(done):
    return dict(json.loads(line) for line in done.stdout.splitlines() if line.startswith('["'))


def said(done):
    return [line.partition("tilegym: ")[2] for line in done.stderr.splitlines() if "tilegym: " in line]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(tiny_config("llama")).save_pretrained(folder / "llama")
    tiny_config("gemma3").save_pretrained(folder / "gemma3")
    return folder


def expected(folder, fused_loss=False):
    """The parts that `patch` swaps, and the stock model's numbers."""
    model, tokens = transformers.AutoModelForCausalLM.from_pretrained(folder / "llama"), torch.arange(2, 10)[None]
    loss = pytest.approx(model(tokens, labels=tokens).loss.item(), rel=1e-5)
    answer = model.generate(tokens, max_new_tokens=3, do_sample=False).tolist()
    swapped = [part.name for part in tilegym.report(tilegym.patch(model, fused_loss=fused_loss)).parts if part.swapped]
    assert {"attention", "mlp", "fast_generate"} <= set(swapped)
    return [swapped, loss, not fused_loss, answer]


def test_a_script_that_makes_models_in_every_way(folder):
    done = run("--", sys.executable, PROGRAM, "every_way", folder)
    found, trained = shown(done), expected(folder)
    assert found["rank None"] == trained
    assert found["from_config"] == found["constructor"] == found["with info"] == trained[0]
    assert "attention" in found["composite"]
    assert found["unsupported"] == [1, 2, 9]
    for name in ("patched again", "nvidia, loaded", "nvidia, from_config"):  # the program's own choice holds
        assert {"attention", "mlp"} & set(found[name]) == {"attention"}
    assert found["unpatched"] == []
    llama, others = (
        "patched LlamaForCausalLM",
        ["patched Gemma3ForConditionalGeneration", "MambaForCausalLM stays stock"],
    )
    assert [line.split(":")[0] for line in said(done)] == [*[llama] * 4, *others, llama]


@pytest.mark.thorough
def test_a_spawned_child_and_a_switch(folder):
    done = run("--fused-loss", "--", sys.executable, PROGRAM, "spawn", folder)
    assert shown(done) == {"rank None": expected(folder, fused_loss=True)}


@pytest.mark.thorough
def test_torchrun(folder):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    done = run("--", *launcher, "--rdzv-backend", "c10d", "--rdzv-endpoint", "localhost:0", PROGRAM, "train", folder)
    assert shown(done) == dict.fromkeys(("rank 0", "rank 1"), expected(folder))


@pytest.mark.thorough
def test_accelerate_launch(folder):
    done = run("--", sys.executable, "-m", "accelerate.commands.launch", "--cpu", PROGRAM, "train", folder)
    assert list(shown(done).values()) == [expected(folder)]


@pytest.mark.thorough
def test_an_environment_that_lacks_tilegym(folder, tmp_path):
    """It has this one's packages but for tilegym, as links."""
    venv.create(tmp_path / "other", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path / "other"}))
    for package in Path(torch.__file__).parents[1].iterdir():
        if "tilegym" not in package.name:
            (packages / package.name).symlink_to(package)
    program = "import sys, transformers as t; [print(t.AutoModel.from_pretrained(sys.argv[1]).dtype) for _ in 'ab']"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = run(
        "--", tmp_path / "other/bin/python", "-P", "-c", program, folder / "llama", environment=environment, cwd=ROOT
    )
    assert done.stdout.split() == ["torch.float32"] * 2
    (line,) = said(done)
    assert line.startswith(f"models stay stock, as {tmp_path}/other/bin/python cannot import it")


def test_arguments_streams_the_environment_and_the_exit_status_pass(tmp_path):
    """And a Python that makes no model imports nothing more, and still runs the user's `sitecustomize`."""
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.stderr.write('mine')\nANSWER = 42")
    program = (
        "import sys; modules = sorted(sys.modules); import json, os, sitecustomize; "
        "print(json.dumps([dict(os.environ), sys.argv, input(), modules, sys.path, sitecustomize.ANSWER])); sys.exit(7)"
    )
    words = [sys.executable, "-c", program, "--", "--help", "--no-mlp", "", "a b", "$HOME;*", "é", "--"]
    environment = ENVIRONMENT | {"PYTHONPATH": f"{ENVIRONMENT['PYTHONPATH']}{os.pathsep}{tmp_path}"}
    plain = subprocess.run(words, env=environment, capture_output=True, text=True, input="typed")
    done = run("--no-rope", "--", *words, environment=environment, status=7, input="typed")
    (variables, *rest), (plain_variables, *plain_rest) = json.loads(done.stdout), json.loads(plain.stdout)
    assert rest == plain_rest
    assert done.stderr == "mine" * 2  # once in the Python that `tilegym` itself is
    changed = {name for name, _ in variables.items() ^ plain_variables.items()}
    assert changed == {"PYTHONPATH", loading.SWITCHES_VARIABLE}
    switches = json.loads(variables[loading.SWITCHES_VARIABLE])
    assert [name for name, is_on in switches.items() if not is_on] == ["rope", "fused_loss"]


def test_the_command_is_the_process_and_gets_its_signals():
    script = "trap 'echo signalled' USR1; echo $$; read line || read line; kill -PIPE $$; echo survived"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*RUN, "sh", "-c", script], env=ENVIRONMENT, **pipes) as process:
        try:
            assert int(process.stdout.readline()) == process.pid
            process.send_signal(signal.SIGUSR1)
            assert process.communicate("go on\n", timeout=30)[0] == "signalled\n"
        finally:
            process.kill()
    assert process.returncode == -signal.SIGPIPE  # which Python ignores, and would hand on as ignored


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 2, "expected a command"),
        (["--", ""], 2, "expected a command"),
        (["--", "./absent"], 127, "cannot run './absent': No such file"),
        (["--", "./train.py"], 126, "use `tilegym run -- python ./train.py`"),
        (["--", "python train.py"], 127, "without quotes"),
    ],
)
def test_a_command_that_cannot_start(words, status, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    (tmp_path / "train.py").touch()
    assert main(["run", *words]) == status
    assert message in capsys.readouterr().err


def test_a_patch_that_fails_half_way_leaves_the_model_stock(folder, monkeypatch, capsys):
    model, swap_parts = transformers.AutoModelForCausalLM.from_pretrained(folder / "llama"), parts.swap_parts

    def fail(target, *args, **kwargs):
        swap_parts(target, *args, **kwargs)
        if target is model:
            raise RuntimeError("no room")

    monkeypatch.setattr(parts, "swap_parts", fail)
    capsys.readouterr()
    loading.patch_new_model(model, True)
    assert capsys.readouterr().err == "tilegym: LlamaForCausalLM stays stock: RuntimeError('no room')\n"
    assert not any(part.swapped for part in tilegym.report(model).parts)
