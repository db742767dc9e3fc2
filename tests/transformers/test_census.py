"""A share of the census. `--thorough` takes all of it."""

import copy
import re
from pathlib import Path

import pytest
import torch
import transformers

import tilegym
from tests.generation.helpers import assert_same_cache, both
from tests.helpers import DEVICE
from tests.transformers import census
from tests.transformers.models import CACHE, on_kernels_alone

PAGE = (Path(__file__).parents[2] / "docs" / "model-types.md").read_text()
ROWS = re.findall(r"^\| `(.+)` \| (.+) \| (yes)? ?\|$", PAGE, re.MULTILINE)
LISTED = {kind: (parts.split(", "), bool(is_fast)) for kind, parts, is_fast in ROWS}
QUICK = (
    *("smollm3", "granitemoe", "glm4", "glm4_moe", "exaone4", "hunyuan_v1_dense", "ministral3", "flex_olmo"),
    *("seed_oss", "minimax_m2", "ministral", "cohere2", "deepseek_v3", "phi", "olmo", "doge", "opt", "mpt"),
    *("cohere", "starcoder2", "diffllama"),
)


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in QUICK else pytest.mark.thorough) for kind in census.TYPES]
)
def test_a_type_gives_stocks_results_and_is_listed_as_it_is(kind):
    found = census.count(kind)
    if f"transformers {transformers.__version__}," in PAGE:
        assert found == LISTED.get(kind)


def test_the_long_tail_is_taken():
    assert len(LISTED) >= 80
    assert sum(is_fast for _, is_fast in LISTED.values()) >= 40


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    "kind",
    ["glm4", "hunyuan_v1_dense", "ministral3", "granitemoe", "exaone_moe", "deepseek_v3", "cohere2", "starcoder2"],
)
def test_what_the_engine_gained_runs_on_the_kernels_and_returns_stocks_cache(kind):
    stock = copy.deepcopy(census.tiny_models(kind)[-1]).to(DEVICE)
    patched, ids = tilegym.patch(copy.deepcopy(stock)), torch.arange(3, 13, device=DEVICE).view(2, 5)
    with on_kernels_alone() as calls:
        actual, expected = both(stock, patched, input_ids=ids, attention_mask=ids > 0, max_new_tokens=2)
    assert "latent_" * (kind == "deepseek_v3") + "attention_step" in {op for op, _ in calls}
    assert_same_cache(actual[CACHE], expected[CACHE])
