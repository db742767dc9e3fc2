"""The benchmark of a whole step of TRL's GRPO: the rollouts, both passes and the update of a LoRA adapter."""

import copy
import importlib
import tempfile
from typing import Any

import torch
from torch import Tensor

from tilegym.bench.contest import Contest
from tilegym.bench.models import random_subject
from tilegym.bench.timer import Batch, wall_us
from tilegym.transformers import patch, report

MODEL, RANK = "Qwen2.5-1.5B", 16
PROMPTS, ANSWERS, PROMPT_TOKENS, ANSWER_TOKENS = 8, 8, 128, 256
MICRO_BATCHES = 4
ROW = f"model/{MODEL}-lora-grpo-{PROMPTS}x{ANSWERS}x{ANSWER_TOKENS}"


def grpo_contest() -> Contest:
    """Rollouts are random, so the result that is checked is the adapted model's logits."""
    subject = random_subject(MODEL, lora_rank=RANK)

    def load() -> Any:
        """It shares the frozen weights, and trains an adapter of its own."""
        model = subject.pytorch()
        return copy.deepcopy(model, {id(x): x for x in model.parameters() if not x.requires_grad})

    ours = patch(load())
    prompts = torch.randint(2, ours.config.vocab_size, (PROMPTS, PROMPT_TOKENS), device=ours.device)

    def logits(model: Any) -> Tensor:
        return model(prompts, logits_to_keep=1).logits

    def batch_of(model: Any) -> Batch:
        trainer = _trainer(model, prompts)
        step = torch.enable_grad()(trainer.train)
        step()
        if model is ours and (notes := report(model)["fast_generate"].notes):
            raise RuntimeError(f"the rollouts are not on the engine: {notes[0]}")
        return Batch(step, 1, is_timed_once=model is not ours)

    exact, pytorch = logits(subject.exact()), logits(subject.pytorch())
    return Contest(ROW, "auto", ours, {"stock": load}, logits, exact, pytorch, batch_of, 3, clock=wall_us)


def _trainer(model: Any, prompts: Tensor) -> Any:
    """Its `train` takes one step, with TRL's defaults. Its tokenizer writes each token as its number."""
    trl, datasets, tokenizers, transformers = map(
        importlib.import_module, ("trl", "datasets", "tokenizers", "transformers")
    )
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(model.config.vocab_size)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")
    config = trl.GRPOConfig(
        tempfile.gettempdir(),  # nothing is written there
        max_steps=1,
        per_device_train_batch_size=PROMPTS * ANSWERS // MICRO_BATCHES,
        gradient_accumulation_steps=MICRO_BATCHES,
        num_generations=ANSWERS,
        max_completion_length=ANSWER_TOKENS,
        use_cpu=not prompts.is_cuda,
        logging_strategy="no",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    rows = datasets.Dataset.from_list([{"prompt": " ".join(map(str, ids))} for ids in prompts.tolist()])
    trainer = trl.GRPOTrainer(model, _even_tokens, config, rows, processing_class=tokenizer)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _even_tokens(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]
