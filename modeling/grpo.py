"""Teach a chat model to answer in about eight words, with TRL's GRPO and LoRA. It exits with 1 unless the reward rises.

The one line that is tilegym's is `tilegym.patch`. The rollouts then run on its engine, with the adapter as it trains.
"""

import argparse
import statistics
import sys
import tempfile
from typing import Any

import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig

import tilegym
from common import model_arguments, positive, run
from tilegym.bench.models import load_model
from tilegym.cases.models import SHAPES

WORDS = 8
LEAST_RISE = 0.15  # of the mean reward, from the first quarter of the steps to the last

QUESTIONS = ("What is {}?", "Describe {}.", "Say something about {}.", "What do you think of {}?")
TOPICS = "rain,a cat,the moon,bread,a river,music,a train,winter,a garden,chess,the sea,a clock,tea,a map,fire,sleep"


def closeness(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    """1 for an answer of `WORDS` words, and a half for one that is half or twice as long."""
    counts = [len(messages[0]["content"].split()) for messages in completions]
    return [min(count, WORDS) / max(count, WORDS) for count in counts]


class Progress(transformers.TrainerCallback):
    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "reward" in logs:
            print(f"step {state.global_step:4}  reward {logs['reward']:.3f}  {logs['step_time']:6.2f} s", flush=True)


def main(arguments: argparse.Namespace) -> None:
    if arguments.model in SHAPES:
        parser.error(f"{arguments.model} has random weights and no tokenizer; give a trained chat model")
    if arguments.steps < 2 or arguments.answers < 2:
        parser.error("--steps and --answers: expected at least 2, as both are compared")
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model, trust_remote_code=False)
    if not tokenizer.chat_template:
        parser.error(f"{arguments.model} has no chat template")
    model = load_model(arguments.model)
    if not arguments.stock:
        tilegym.patch(model)
    texts = [question.format(topic) for question in QUESTIONS for topic in TOPICS.split(",")] * arguments.prompts
    prompts = Dataset.from_list([{"prompt": [{"role": "user", "content": text}]} for text in texts])

    transformers.set_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            folder,
            max_steps=arguments.steps,
            per_device_train_batch_size=arguments.prompts * arguments.answers,
            num_generations=arguments.answers,
            max_completion_length=arguments.tokens,
            learning_rate=3e-4,
            lr_scheduler_type="constant",
            bf16=torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        trainer = trl.GRPOTrainer(
            model, closeness, config, prompts, processing_class=tokenizer, peft_config=adapter, callbacks=[Progress()]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()

    if not arguments.stock:
        rollouts = tilegym.report(model)["fast_generate"]
        if rollouts.notes or not rollouts.swapped:
            sys.exit(f"The rollouts did not run on the engine: {'; '.join(rollouts.notes)}")
        print("The rollouts ran on the engine.")
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    quarter = max(len(rewards) // 4, 1)
    first, last = statistics.mean(rewards[:quarter]), statistics.mean(rewards[-quarter:])
    print(f"The mean reward went from {first:.3f} to {last:.3f}.")
    if not last - first >= LEAST_RISE:
        sys.exit(f"It should have risen by {LEAST_RISE}.")


if __name__ == "__main__":
    parser = model_arguments(__doc__)
    parser.add_argument("--steps", type=positive, default=48)
    parser.add_argument("--prompts", type=positive, default=8, help="in each step")
    parser.add_argument("--answers", type=positive, default=8, help="to each prompt")
    parser.add_argument("--tokens", type=positive, default=32, help="the most in an answer")
    parser.add_argument("--stock", action="store_true", help="leave the model unpatched, to compare")
    run(main, parser)
