"""QLoRA: train adapters on a text file, over a model in 4 bits. The one line that is tilegym's is `tilegym.patch`."""

import argparse
from typing import Any

import tilegym
from common import positive
from on_text import fine_tune, text_arguments
from tilegym.bench.models import random_subject
from tilegym.cases.models import SHAPES
from training import load_in_nf4, with_lora


def load(arguments: argparse.Namespace) -> Any:
    name = arguments.model
    model = with_lora(random_subject(name, "nf4").load() if name in SHAPES else load_in_nf4(name), arguments.rank)
    return model if arguments.stock else tilegym.patch(model)


if __name__ == "__main__":
    parser = text_arguments(__doc__, 2e-4, "adapter")
    parser.add_argument("--rank", type=positive, default=16)
    fine_tune(load, parser)
