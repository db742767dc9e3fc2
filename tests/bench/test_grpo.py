from unittest import mock

import pytest
import torch

import tilegym
from tests.helpers import dev_module
from tilegym.bench import grpo
from tilegym.cases.models import SHAPES
from tilegym.transformers.generation.rows import Rows

TINY = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 5000}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture
def contest(monkeypatch, tmp_path):
    dev_module("trl")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setitem(SHAPES, grpo.MODEL, SHAPES[grpo.MODEL] | TINY)
    with mock.patch.multiple(grpo, PROMPTS=2, ANSWERS=4, PROMPT_TOKENS=5, ANSWER_TOKENS=4), torch.no_grad():
        yield grpo.grpo_contest()


def test_each_timed_run_is_a_whole_step_and_only_ours_is_on_the_engine(contest):
    for model, rollouts in ((contest.ours, 1), (contest.peers["stock"](), 0)):
        assert contest.fault_of(contest.result_of(model)) is None
        batch = contest.batch_of(model)
        for _ in range(2):
            before = [x.clone() for x in model.parameters() if x.requires_grad]
            with (
                mock.patch.object(Rows, "start", autospec=True, side_effect=Rows.start) as start,
                tilegym.record_calls() as calls,
            ):
                batch.run()
            assert (start.call_count, bool(calls)) == (rollouts, bool(rollouts))
            assert not all(map(torch.equal, before, (x for x in model.parameters() if x.requires_grad)))
