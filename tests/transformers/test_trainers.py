"""transformers' and TRL's trainers take a patched model as they take a stock one, and log the same numbers."""

import peft
import pytest
import tokenizers
import torch
import transformers

from tests.helpers import ON_GPU
from tests.transformers.models import VOCABULARY, on_kernels_alone, stock_and_patched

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
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="1"
    )


def assert_same_training(family, make_trainer):
    """Returns the ops that ran."""
    stock, patched = map(make_trainer, stock_and_patched(family))
    stock.train()
    with on_kernels_alone() as calls:
        patched.train()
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


@pytest.mark.parametrize("options", [{}, {"padding_free": True, "max_length": None}, {"lora": True}], ids=str)
def test_sft_trainer(options, settings, tokenizer):
    # Part of the `dev` extra; a GPU host may run the suite without it.
    trl, datasets = (pytest.importorskip(name) if ON_GPU else __import__(name) for name in ("trl", "datasets"))
    options = dict(options)
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False) if options.pop("lora", False) else None

    def make_trainer(model):
        torch.manual_seed(1)
        config, documents = trl.SFTConfig(**settings, **options), datasets.Dataset.from_list(DOCUMENTS)
        return trl.SFTTrainer(model, config, train_dataset=documents, processing_class=tokenizer, peft_config=lora)

    assert assert_same_training("qwen2", make_trainer) >= {"rms_norm", "rope", "attention"}
