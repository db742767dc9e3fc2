"""What the programs that fine-tune on a text file share: their arguments, and a run from the text to a saved result."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

import tilegym
from common import model_arguments, positive, run
from tilegym.cases.models import SHAPES
from training import random_batches, read_text, train


def text_arguments(description: str | None, rate: float, result: str) -> argparse.ArgumentParser:
    parser = model_arguments(description)
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's language reference)")
    parser.add_argument("--steps", type=positive, default=50)
    parser.add_argument("--batch", type=positive, default=4)
    parser.add_argument("--length", type=positive, default=512)
    parser.add_argument("--learning-rate", type=learning_rate, default=rate)
    parser.add_argument("--output", type=Path, help=f"a new or empty folder for the trained {result}")
    parser.add_argument("--stock", action="store_true", help="leave the model unpatched, to compare")
    return parser


def learning_rate(text: str) -> float:
    if not 0 < float(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a number between 0 and 1, got {text}")
    return float(text)


def fine_tune(load: Callable[[argparse.Namespace], Any], parser: argparse.ArgumentParser) -> None:
    run(lambda arguments: _fine_tune(load, parser, arguments), parser)


def _fine_tune(
    load: Callable[[argparse.Namespace], Any], parser: argparse.ArgumentParser, arguments: argparse.Namespace
) -> None:
    output, tokenizer = (
        arguments.output,
        None if arguments.model in SHAPES else AutoTokenizer.from_pretrained(arguments.model, trust_remote_code=False),
    )
    if output is not None and output.exists() and (output.is_file() or any(output.iterdir())):
        parser.error(f"--output: {output} is not an empty folder")
    try:
        text = read_text(arguments.text)
        tokens = torch.tensor(list(text.encode()) if tokenizer is None else tokenizer(text, verbose=False)["input_ids"])
        batches = random_batches(tokens, arguments.steps, arguments.batch, arguments.length)
        if output is not None:
            output.mkdir(parents=True, exist_ok=True)  # now, and not after the training
    except (OSError, ValueError) as error:
        parser.error(
            f"{arguments.text or 'the default text'}: {error}" if isinstance(error, ValueError) else str(error)
        )

    model = load(arguments)
    if not arguments.stock:
        print(tilegym.report(model))
    last = time.perf_counter()
    for step, loss in enumerate(train(model, batches, arguments.learning_rate), 1):
        seconds, last = time.perf_counter() - last, time.perf_counter()
        print(f"step {step:4}  loss {loss:.4f}  {batches[0].numel() / seconds:9.0f} tokens/s")
    if torch.cuda.is_available():
        print(f"Peak memory: {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")
    if output is not None:
        for part in filter(None, (model, tokenizer)):
            part.save_pretrained(output)
