"""Fine-tune a patched model on a text file. The one line that is tilegym's is `tilegym.patch`."""

import argparse
from typing import Any

import torch

import tilegym
from on_text import fine_tune, text_arguments
from tilegym.bench.models import load_model


def load(arguments: argparse.Namespace) -> Any:
    model = load_model(arguments.model, dtype=torch.float32)
    return model if arguments.stock else tilegym.patch(model)


if __name__ == "__main__":
    fine_tune(load, text_arguments(__doc__, 2e-5, "model"))
