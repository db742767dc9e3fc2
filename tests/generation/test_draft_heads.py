"""Gemma 4's assistants and MTP layers guess what they do in transformers, and change no token."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import transformers
from transformers.modeling_layers import MtpModel

import tilegym
from tests.generation.helpers import EVERYTHING, generate_fast, prompt, why_not_fast
from tests.helpers import DEVICE, on_each_language
from tests.transformers.models import (
    LARGE_GEMMA4,
    VOCABULARY,
    WINDOW,
    assert_same,
    on_kernels_alone,
    stock_and_patched,
    tiny_config,
    tiny_model,
)
from tilegym.engine.drafts.checker import Checker
from tilegym.engine.drafts.choice import Choice
from tilegym.engine.drafts.costs import Costs
from tilegym.engine.drafts.head import HeadDrafter
from tilegym.engine.drafts.pace import Pace
from tilegym.engine.runner import Runner
from tilegym.transformers.families import family_of
from tilegym.transformers.generation import mtp
from tilegym.transformers.generation.gemma_assistant import _read_head
from tilegym.transformers.generation.reader import Reader

pytestmark = pytest.mark.usefixtures("small_pools")

each_loop = pytest.mark.parametrize("outputs", [{}, EVERYTHING], ids=["at once", "token by token"])


@pytest.fixture(autouse=True)
def _cheap_drafts(monkeypatch):
    monkeypatch.setattr(Costs, "step", lambda self, rows, width: self.layers**3)


def shaken(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(float(parameter.ndim == 1), 0.15)  # an MTP layer's experts start as raw memory
    return model.to(DEVICE).eval()


def record_guesses(monkeypatch, kind, text):
    """The logits of each guess, by row and length. Every other draft is then replaced by the true text."""
    guesses, draft, future = {}, kind.draft, torch.nn.functional.pad(text, (0, 16))

    def recorded(self, tape, count, choose):
        lengths = tape.lengths[:, 0].tolist()

        def choosing(logits, place=0):
            for row, length in enumerate(lengths):
                guesses.setdefault((row, length, place), logits[row, 0].clone())
            return Choice.__call__(choose, logits, place)

        written = draft(self, tape, count, choosing)
        if written and lengths[0] % 2:
            tape.write(0, future.gather(1, tape.lengths + tape.span(0, written)))
        return written

    monkeypatch.setattr(kind, "draft", recorded)
    return guesses


def gemma_assistant(has_clusters=False, **options):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    sizes |= {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    clusters = {"use_ordered_embeddings": has_clusters, "num_centroids": 8, "centroid_intermediate_top_k": 3}
    text = tiny_config("gemma4_text", **sizes, **options)
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=64, **clusters)
    assistant = shaken(transformers.Gemma4AssistantForCausalLM(config))
    if has_clusters:
        assistant.masked_embedding.token_ordering.copy_(torch.randperm(text.vocab_size))
    assistant.generation_config.update(num_assistant_tokens=2, num_assistant_tokens_schedule="constant")
    return assistant


@each_loop
@pytest.mark.parametrize("has_clusters", [False, True], ids=["shared keys", "clusters"])
@pytest.mark.usefixtures("as_graphs")
@torch.no_grad()
def test_a_gemma_assistant(has_clusters, outputs, monkeypatch):
    stock, patched = stock_and_patched("gemma4_text", vocab_size=96, **LARGE_GEMMA4 if has_clusters else {})
    assistant, given = gemma_assistant(has_clusters, vocab_size=96), {**prompt(9, 6), "max_new_tokens": 12}
    guesses = record_guesses(monkeypatch, HeadDrafter, text := stock.generate(**given))
    actual = generate_fast(patched, **given, **outputs, assistant_model=assistant)
    assert (actual.sequences if outputs else actual).tolist() == text.tolist()
    starts = [key[:2] for key in guesses if key[2] == 0 and key[1] < text.shape[1]]
    assert 4 <= len(starts) < 20
    for row, length in starts:
        own = text[row : row + 1, 3 * row : length]
        seen = stock.model(own[:, :-1], return_shared_kv_states=True, use_cache=False)
        hidden, token, shared = seen.last_hidden_state[:, -1:], own[:, -1:], dict(seen.shared_kv_states)
        shared["sliding_attention"] = tuple(x[:, :, -WINDOW:] for x in shared["sliding_attention"])
        for place in range(2):
            inputs = torch.cat((stock.get_input_embeddings()(token), hidden), 2)
            position = torch.tensor([[own.shape[1] - 1]], device=DEVICE)
            guess = assistant(inputs_embeds=inputs, position_ids=position, shared_kv_states=shared)
            ours = guesses[row, length, place]
            assert ours.isfinite().sum() == (36 if has_clusters else 96)
            assert_same(ours[ours.isfinite()], guess.logits[0, 0, ours.isfinite()])
            hidden, token = guess.last_hidden_state, guess.logits.argmax(2)


@on_each_language
@pytest.mark.thorough
@pytest.mark.usefixtures("kernels")
def test_a_gemma_assistant_on_kernels(monkeypatch):
    (stock, patched), assistant, found = stock_and_patched("gemma4_text", **LARGE_GEMMA4), gemma_assistant(), []
    text = stock.generate(**(given := {**prompt(9), "max_new_tokens": 4}))
    for backend in (tilegym.use_backend("pytorch"), on_kernels_alone()):
        with backend, monkeypatch.context() as context:
            found.append(record_guesses(context, HeadDrafter, text))
            assert generate_fast(patched, **given, assistant_model=assistant).tolist() == text.tolist()
    assert_same(*(torch.stack(list(guesses.values())) for guesses in found))


def test_a_gemma_assistants_step_could_be_captured(monkeypatch):
    """On the meta device, where a read on the host fails."""
    model = tilegym.patch(tiny_model("gemma4_text", vocab_size=96)).to("meta")
    decoder = family_of(model).read_decoder(Reader(model, family_of(model).has))
    runner, assistant = Runner(decoder), gemma_assistant(True, vocab_size=96).to("meta")
    head = _read_head(Reader(assistant, None), model, mock.Mock(runner=runner, verify=lambda: decoder))
    (sequence := runner.memory.new_sequence()).start_at(5)
    drafter = HeadDrafter(head, "", checker := Checker(runner, [sequence], [0], 96))
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())  # which knows no such device
    zero, hidden = torch.zeros((1, 1), dtype=torch.int64, device="meta"), torch.zeros((1, 64), device="meta")
    results = runner.run_widened("", drafter._step, checker.feeds(), 1, zero, zero, hidden)
    assert [result.shape for result in results] == [(1, 96), (1, 64)]


def test_a_gemma_assistant_for_another_model_is_transformers_to_refuse():
    _, patched = stock_and_patched("llama")
    with pytest.raises(ValueError, match="Gemma4"):
        patched.generate(**prompt(4), max_new_tokens=3, assistant_model=gemma_assistant())
    assert "the model is not" in why_not_fast(patched)


@each_loop
@torch.no_grad()
def test_an_mtp_layer(outputs, monkeypatch):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    config = transformers.Glm4MoeConfig(**sizes, n_routed_experts=4, num_experts_per_tok=2, pad_token_id=0)
    stock = transformers.Glm4MoeForCausalLM(config)
    layer = shaken(MtpModel(shaken(stock), 1))
    patched, widths = tilegym.patch(copy.deepcopy(stock)), iter([2, 2, 1, 1, 2] * 9)
    monkeypatch.setattr(MtpModel, "from_pretrained", lambda model, **_: layer.tie_with_main_model(model) or layer)
    monkeypatch.setattr(Pace, "next_width", lambda _: next(widths))
    given = {**prompt(9, 6), "max_new_tokens": 12, "prefill_chunk_size": 4}
    given["eos_token_id"] = stock.generate(**given)[1, 14].item()
    guesses = record_guesses(monkeypatch, mtp._MtpDrafter, text := stock.generate(**given))
    actual = generate_fast(patched, **given, **outputs, use_mtp=True)
    assert (actual.sequences if outputs else actual).tolist() == text.tolist()
    starts = [(row, length) for row, length, _ in guesses if given["eos_token_id"] not in text[row, 9:length]]
    assert len(starts) >= 4
    for row, length in starts:
        own = text[row : row + 1, 3 * row : length]
        hidden, positions = stock.model(own[:, :-1]).last_hidden_state, torch.arange(1, own.shape[1], device=DEVICE)
        expected = layer(
            own[:, 1:], hidden, torch.ones_like(own[:, 1:]), positions[None], mtp.MtpCache(config=layer.config)
        )[1]
        assert_same(guesses[row, length, 0], expected[0, 0])
