"""transformers' and TRL's trainers take a patched model as they take a stock one, and log the same numbers."""

import contextlib
import copy
from unittest import mock

import peft
import pytest
import tokenizers
import torch
import transformers

import tilegym
from tests.generation.helpers import EVERYTHING, generate_fast, prompt, why_not_fast
from tests.helpers import DEVICE, ON_GPU, dev_module, under_test
from tests.test_docs import examples_in
from tests.transformers.models import VOCABULARY, on_kernels_alone, stock_and_patched, tiny_model
from tilegym.testing import relative_error
from tilegym.transformers.generation.rows import Rows

pytestmark = pytest.mark.usefixtures("training")

DOCUMENTS = [
    {"input_ids": [2 + (7 * length + 3 * i) % 90 for i in range(length)]} for length in (5, 12, 9, 4, 11, 7, 6, 10)
]


@pytest.fixture
def settings(tmp_path):
    return {
        "output_dir": tmp_path,
        "max_steps": 2,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "optim": "sgd",
        "learning_rate": 0.5,
        "logging_steps": 1,
        "report_to": [],
        "disable_tqdm": True,
        "use_cpu": not ON_GPU,
        "bf16": False,
    }


@pytest.fixture
def tokenizer():
    words = tokenizers.models.WordLevel({str(number): number for number in range(VOCABULARY)}, unk_token="0")
    splitter = tokenizers.Tokenizer(words)
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="0", eos_token="1", chat_template=template
    )


def assert_same_training(family, make_trainer):
    """Returns the ops that ran."""
    return assert_same_trainers(*map(make_trainer, stock_and_patched(family)))


def assert_same_trainers(stock, patched, running=on_kernels_alone):
    before = copy.deepcopy(stock.model.state_dict())
    transformers.set_seed(2)
    stock.train()
    transformers.set_seed(2)
    with running() as calls:
        patched.train()
    assert max((x - before[name]).abs().max() for name, x in stock.model.state_dict().items()) > 3e-3
    ours, theirs = (
        [(entry["loss"], entry["grad_norm"]) for entry in trainer.state.log_history if "loss" in entry]
        for trainer in (patched, stock)
    )
    assert len(theirs) == 2
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=0)
    torch.testing.assert_close(patched.model.state_dict(), stock.model.state_dict(), rtol=0, atol=1e-4)
    return {op for op, _ in calls}


@pytest.mark.parametrize(("family", "checkpoints"), [("qwen2", False), ("gemma2", True), ("qwen3_moe", False)])
def test_trainer(family, checkpoints, settings, tokenizer):
    arguments = transformers.TrainingArguments(**settings, gradient_checkpointing=checkpoints)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    ran = assert_same_training(family, lambda model: transformers.Trainer(model, arguments, collator, DOCUMENTS))
    assert "fused_linear_cross_entropy" in ran


def test_trainer_evaluates_with_logits(settings, tokenizer):
    arguments = transformers.TrainingArguments(**settings)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    stock, patched = (
        transformers.Trainer(model, arguments, collator).predict(DOCUMENTS[:1]) for model in stock_and_patched("gemma2")
    )
    torch.testing.assert_close(patched.predictions, stock.predictions, rtol=0, atol=1e-4)
    assert patched.metrics["test_loss"] == pytest.approx(stock.metrics["test_loss"], rel=1e-5)


PACKING = {"packing": True, "packing_strategy": "wrapped", "max_length": 8}


@pytest.mark.parametrize("options", [{}, {"padding_free": True, "max_length": None}, {"lora": True}, PACKING], ids=str)
def test_sft_trainer(options, settings, tokenizer):
    trl, datasets = dev_module("trl"), dev_module("datasets")
    options = dict(options)
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False) if options.pop("lora", False) else None

    def make_trainer(model):
        torch.manual_seed(1)
        config, documents = trl.SFTConfig(**settings, **options), datasets.Dataset.from_list(DOCUMENTS)
        return trl.SFTTrainer(model, config, train_dataset=documents, processing_class=tokenizer, peft_config=lora)

    assert assert_same_training("qwen2", make_trainer) >= {"rms_norm", "rope", "attention"}


class Generating(transformers.TrainerCallback):
    def __init__(self):
        self.answers = []

    def on_step_end(self, *_, model, **__):
        self.answers.append(assert_generates_fast(model))


def assert_generates_fast(model):
    """What the model says in training mode and under a trainer's wrappers is what its weights say."""
    stock, given = tiny_model("llama").to(model.dtype), {**prompt(5, 3), "max_new_tokens": 3, **EVERYTHING}
    stock.load_state_dict(model.state_dict())
    with mock.patch.object(Rows, "advance", autospec=True, side_effect=Rows.advance) as step:
        actual = model.generate(**given)
    assert not why_not_fast(model)
    assert step.call_count == 2
    expected = stock(actual.sequences, attention_mask=(actual.sequences != 0) | (torch.arange(8, device=DEVICE) > 4))
    assert relative_error(torch.stack(actual.logits, 1).double(), expected.logits[:, 4:-1].double()) < 0.1
    return actual


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("option", ["bf16", "gradient_checkpointing"])
def test_generate_stays_fast_within_and_after_a_trainer(option, dtype, settings, tokenizer):
    model, callback = tilegym.patch(tiny_model("llama").to(dtype)), Generating()
    arguments = transformers.TrainingArguments(**settings | {option: True, "max_steps": 1})
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    with tilegym.use_backend("pytorch"):
        transformers.Trainer(model, arguments, collator, DOCUMENTS, callbacks=[callback]).train()
        assert len(callback.answers) == 1
        assert_generates_fast(model)


PROMPTS = ["5 6 7", "8 9", "11 12 13 14", "20"]
PAIRS = [{"prompt": text, "chosen": f" {30 + i} 41 42", "rejected": f" {50 + i} 9"} for i, text in enumerate(PROMPTS)]
CHATS = [
    {"messages": [{"role": "user", "content": pair["prompt"]}, {"role": "assistant", "content": pair["chosen"]}]}
    for pair in PAIRS
]

each_way = pytest.mark.parametrize("lora", [False, True], ids=["all weights", "lora"])


def sum_of_tokens(completion_ids, **_):
    return [float(sum(ids)) for ids in completion_ids]


@pytest.fixture
def trl_trainer(settings, tokenizer):
    """Makes one of a kind, for a model. The reference or the teacher is patched if the model is."""
    trl, datasets = dev_module("trl"), dev_module("datasets")

    def make(kind, model, lora, trainer=None, **options):
        torch.manual_seed(1)
        other, options = tiny_model("llama"), settings | options
        other = tilegym.patch(other) if tilegym.report(model)["rms_norm"].swapped else other
        adapter = peft.LoraConfig(target_modules="all-linear", init_lora_weights="gaussian", **lora) if lora else None
        rows = {"DPO": PAIRS, "GRPO": [{"prompt": text} for text in PROMPTS], "GKD": CHATS}[kind]
        given = {
            "train_dataset": datasets.Dataset.from_list(rows),
            "processing_class": tokenizer,
            "peft_config": adapter,
        }
        if kind == "DPO":
            return trl.DPOTrainer(model, None if lora else other, trl.DPOConfig(**options), **given)
        if kind == "GRPO":
            config = trl.GRPOConfig(**options, num_generations=2, max_completion_length=4)
            return trl.GRPOTrainer(model, sum_of_tokens, config, **given)
        gkd = dev_module("trl.experimental.gkd")
        return (trainer or gkd.GKDTrainer)(model, other, gkd.GKDConfig(**options, max_new_tokens=4), **given)

    return make


@contextlib.contextmanager
def on_references():
    """For runs that would take the emulator minutes. A GPU runs the kernels."""
    with tilegym.use_backend(under_test() if ON_GPU else "pytorch"), tilegym.record_calls() as calls:
        yield calls


def rollouts_on_the_engine():
    return mock.patch.object(Rows, "start", autospec=True, side_effect=Rows.start)


@each_way
def test_dpo_trainer(lora, trl_trainer):
    trainers = (trl_trainer("DPO", model, lora and {"r": 4}, beta=0.5) for model in stock_and_patched("llama"))
    assert assert_same_trainers(*trainers, on_references) >= {"rms_norm", "rope", "attention"}


@pytest.mark.parametrize(
    ("kind", "lora", "options", "calls"),
    [
        ("GRPO", None, {"gradient_checkpointing": False, "top_k": 20, "temperature": 0.8}, 2),
        ("GRPO", {"r": 4}, {"beta": 0.1, "top_p": 0.9, "repetition_penalty": 1.2, "pad_to_multiple_of": 8}, 2),
        ("GRPO", {"lora_dropout": 0.1}, {"disable_dropout": True}, 2),
        ("GKD", None, {"lmbda": 1.0}, 4),
        ("GKD", {"lora_dropout": 0.1}, {"lmbda": 1.0}, 4),
    ],
    ids=str,
)
def test_trainers_that_generate(kind, lora, options, calls, trl_trainer, caplog):
    """Both sample with the same random numbers, and so train on the same answers."""
    stock, patched = (trl_trainer(kind, model, lora, **options) for model in stock_and_patched("llama"))
    with rollouts_on_the_engine() as rollouts:
        assert assert_same_trainers(stock, patched, on_references) >= {"attention_step", "attention"}
    assert rollouts.call_count == calls
    assert not why_not_fast(patched.model)
    assert "slower loop" not in caplog.text


class Answering(transformers.TrainerCallback):
    """After each step: the engine's logits, those of the model's own code, and those without the adapter."""

    def __init__(self):
        self.logits = []

    @torch.no_grad()
    def on_step_end(self, *_, model, **__):
        answer = generate_fast(model, **prompt(5), max_new_tokens=3, min_new_tokens=3, **EVERYTHING)
        stock = tilegym.unpatch(copy.deepcopy(model.get_base_model()))
        own = stock.lm_head(stock.model(answer.sequences).last_hidden_state)
        with model.disable_adapter():
            base = model(answer.sequences).logits
        self.logits.append([torch.stack(answer.logits, 1), own[:, 4:-1], base[:, 4:-1]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["GRPO", "GKD"])
def test_rollouts_follow_an_fp32_adapter_in_mixed_precision(kind, dtype, trl_trainer, caplog):
    """The model is patched last, as it has to be if the trainer loads it."""
    options = {"bf16": True, "optim": "adamw_torch", "learning_rate": 0.02} | ({"lmbda": 1.0} if kind == "GKD" else {})
    trainer, callback = trl_trainer(kind, tiny_model("llama").to(dtype), {"r": 4}, **options), Answering()
    trainer.add_callback(callback)
    tilegym.patch(trainer.model)
    with on_references(), rollouts_on_the_engine() as rollouts:
        trainer.train()
    assert {x.dtype for x in trainer.model.parameters() if x.requires_grad} == {torch.float32}
    assert rollouts.call_count == 2 + (2 if kind == "GRPO" else 4)
    assert "slower loop" not in caplog.text
    assert len(callback.logits) == 2
    for engines, own, base in callback.logits:
        assert 4 * relative_error(engines, own) < relative_error(base, own)


@pytest.mark.parametrize("kind", ["GRPO", "GKD"])
@pytest.mark.parametrize("patches_last", [False, True])
def test_rollouts_of_all_weights_in_mixed_precision(kind, patches_last, trl_trainer, caplog):
    model, options = tiny_model("llama"), {"lmbda": 1.0} if kind == "GKD" else {}
    trainer = trl_trainer(
        kind, model if patches_last else tilegym.patch(model), None, bf16=True, max_steps=1, **options
    )
    if patches_last:
        tilegym.patch(trainer.model)
    with on_references() as calls:
        trainer.train()
    assert {op for op, _ in calls} >= {"attention_step", "attention"}
    assert not why_not_fast(model)
    assert "slower loop" not in caplog.text


@pytest.mark.parametrize(
    ("lora", "options", "warning"),
    [
        ({"lora_dropout": 0.1}, {}, "disable_dropout=True"),
        (None, {"cast_lm_head_to_fp32": True}, "lm_head has a forward"),
    ],
    ids=["dropout", "fp32 head"],
)
def test_rollouts_that_take_the_ordinary_loop_say_why(lora, options, warning, trl_trainer, caplog):
    trainer = trl_trainer("GRPO", tilegym.patch(tiny_model("llama")), lora, max_steps=1, **options)
    with on_references():
        trainer.train()
    assert caplog.text.count(warning) == 1


@pytest.mark.parametrize("beta", [0.0, 0.3])
def test_the_docs_gkd_trainer_on_the_fused_divergence(beta, trl_trainer):
    dev_module("trl")
    exec(next(example for example in examples_in("docs/trl.md") if "GKDTrainer" in example), names := {})
    stock, patched = stock_and_patched("llama")
    stock = trl_trainer("GKD", stock, None, lmbda=0.0, beta=beta)
    patched = trl_trainer("GKD", patched, None, names["FusedGKDTrainer"], lmbda=0.0, beta=beta)
    assert "fused_linear_divergence" in assert_same_trainers(stock, patched, on_references)
