"""What the programs here share: their `model` argument, and turning a prompt into tokens."""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from tilegym.backend import assert_backend_available
from tilegym.cases.models import SHAPES


class TokenNumbers:
    """Stands in for a tokenizer where the weights are random, and the text would mean nothing."""

    def decode(self, tokens: Any, **_: Any) -> str:
        return "".join(f"{int(token)} " for token in tokens)


def model_arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    choices = f"a name on the Hugging Face Hub, a folder, or for random weights one of {', '.join(SHAPES)}"
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help=choices)
    return parser


def run(main: Callable[[argparse.Namespace], None], parser: argparse.ArgumentParser) -> None:
    """A model that is not there, or a backend that cannot run, ends in one line and not in a traceback."""
    arguments = parser.parse_args()
    try:
        assert_backend_available(getattr(arguments, "backend", "auto"))
        if arguments.model not in SHAPES:
            AutoConfig.from_pretrained(arguments.model, trust_remote_code=False)
    except (OSError, ValueError) as error:
        parser.error(
            f"{error}\nRandom weights are there for: {', '.join(SHAPES)}" if isinstance(error, OSError) else str(error)
        )
    main(arguments)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1, got {text}")
    return int(text)


def encode_prompt(model_name: str, text: str, device: torch.device) -> tuple[Tensor, Any]:
    """The prompt's tokens, through the model's chat template if it has one, and the tokenizer."""
    if model_name in SHAPES:
        return torch.tensor([[1, *text.encode()]], device=device), TokenNumbers()
    tokenizer = AutoTokenizer.from_pretrained(model_name, trust_remote_code=False)
    if tokenizer.chat_template:
        encoded = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
    else:
        encoded = tokenizer(text)
    return torch.tensor([encoded["input_ids"]], device=device), tokenizer
