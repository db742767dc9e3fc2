"""Patch a model, answer a prompt, and compare the answer and the speed with the stock model's."""

import argparse
import time
from typing import Any

import torch
from torch import Tensor

import tilegym
from common import encode_prompt, model_arguments, positive, run
from tilegym.bench.models import load_model
from tilegym.testing import relative_error


def generate(model: Any, prompt: Tensor, count: int) -> tuple[Tensor, float]:
    """The greedy continuation, and its tokens per second. The first run compiles the kernels, and is not timed."""
    for _ in range(2):
        start = time.perf_counter()
        tokens = model.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, do_sample=False
        ).cpu()
    return tokens.to(prompt.device), (tokens.shape[1] - prompt.shape[1]) / (time.perf_counter() - start)


@torch.no_grad()
def main(arguments: argparse.Namespace) -> None:
    model = load_model(arguments.model)
    prompt, tokenizer = encode_prompt(arguments.model, arguments.prompt, model.device)
    stock_tokens, stock_speed = generate(model, prompt, arguments.tokens)
    stock_logits = model(stock_tokens).logits

    tilegym.patch(model)
    print(f"{arguments.model} on {model.device}, {model.dtype}: {tilegym.report(model)}\n")
    tokens, speed = generate(model, prompt, arguments.tokens)
    with tilegym.record_calls() as calls:
        logits = model(stock_tokens).logits
        model(stock_tokens[:, :1])
    print(f"> {arguments.prompt}\n{tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True)}\n")

    print("Backends: ", ", ".join(f"{op} on {backend}" for op, backend in sorted(calls)))
    same = (logits.argmax(-1) == stock_logits.argmax(-1)).float().mean().item()
    error = relative_error(logits, stock_logits)
    print(f"Agreement: fed the stock model's text, {same:.0%} of next tokens match; logits differ by {error:.1e}")
    print(f"Speed:     {speed:.1f} tokens/s patched, {stock_speed:.1f} stock")


if __name__ == "__main__":
    parser = model_arguments(__doc__)
    parser.add_argument("--prompt", default="Explain in two sentences why GPUs are good at matrix products.")
    parser.add_argument("--tokens", type=positive, default=48, help="the most to generate")
    run(main, parser)
