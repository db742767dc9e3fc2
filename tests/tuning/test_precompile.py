import os
import subprocess
import sys

import pytest
import torch
import transformers

from tests.generation.helpers import real_tokens
from tests.helpers import on_each_language
from tilegym.bench.models import load_config
from tilegym.testing import cubins, triton_builds
from tilegym.tuning import precompile

SMALL = {"num_hidden_layers": 2, "vocab_size": 256, "hidden_size": 256, "head_dim": 64, "intermediate_size": 512}
MODELS = {"Gemma2-2B": {"sliding_window": 48}, "Qwen3-30B-A3B": {"num_experts": 16, "moe_intermediate_size": 64}}


def launches_of(backend, work):
    """What would be compiled. For cuTile that is the signature for any length, as `generate` asks for that."""
    collecting = cubins.collect_launches(90) if backend == "cutile" else triton_builds.collect_launches("sm_90")
    with collecting as launches, real_tokens():
        work()
    if backend == "cutile":
        return {(x.name, x.kernel, x.kernel.for_any_length(x.signature).symbol) for x in launches}
    return {(x.name, str(x.specialisation), str(x.options)) for x in launches}


@on_each_language
@pytest.mark.parametrize(("name", "batch"), [("Gemma2-2B", 3), ("Qwen3-30B-A3B", 1)])
def test_its_requests_reach_the_kernels_of_others(name, batch, kernel_backend):
    model = precompile.hollow_model(load_config(name, **SMALL, **MODELS[name]), torch.bfloat16, "cpu")
    ahead = launches_of(
        kernel_backend, lambda: [precompile.answer(model, *x) for x in precompile.requests([batch], 99)]
    )
    later = launches_of(kernel_backend, lambda: [precompile.answer(model, batch, n) for n in (7, 19, 47, 80)])
    assert len(later) > 8
    assert not later - ahead


FIRST_REQUEST = """
import sys, torch, tilegym
from tilegym.bench.models import load_model
from tilegym.kernels.cutile import compiling
from tilegym.backend import assert_backend_available
assert_backend_available("cutile")
compiling._run_tileiras = lambda *_: sys.exit("a kernel was compiled")
model = tilegym.patch(load_model(sys.argv[1]))
for length in (21, 3, 70):
    ids = torch.randint(99, (1, length), device="cuda")
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=9, do_sample=True, pad_token_id=0)
"""


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_a_first_request_compiles_nothing(backend, tmp_path):
    model, caches = tmp_path / "model", tmp_path / "caches"
    config = load_config("Qwen2.5-0.5B", **SMALL, num_attention_heads=4)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(model)
    folders = {name: str(caches / name) for name in ("CUDA_TILE_CACHE_DIR", "TRITON_CACHE_DIR", "TILEGYM_CACHE_DIR")}
    environment = os.environ | folders | {"TILEGYM_BACKEND": backend}
    subprocess.run(
        [sys.executable, "-m", "tilegym", "precompile", model, "--max-prompt", "80"], env=environment, check=True
    )
    before = set(caches.rglob("*.cubin"))
    assert before or backend == "auto"
    subprocess.run([sys.executable, "-c", FIRST_REQUEST, model], env=environment, check=True)
    assert set(caches.rglob("*.cubin")) == before
