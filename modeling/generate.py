"""Answer a prompt with a patched model, printing the text as it comes."""

import argparse

import torch
from transformers import TextStreamer

import tilegym
from common import encode_prompt, model_arguments, positive, run
from tilegym.bench.models import load_model


def main(arguments: argparse.Namespace) -> None:
    model = tilegym.patch(load_model(arguments.model))
    prompt, tokenizer = encode_prompt(arguments.model, arguments.prompt, model.device)
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    with tilegym.use_backend(arguments.backend):
        model.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=arguments.tokens, streamer=streamer
        )


if __name__ == "__main__":
    parser = model_arguments(__doc__)
    parser.add_argument("--prompt", required=True)
    parser.add_argument("--tokens", type=positive, default=256, help="the most to generate")
    parser.add_argument("--backend", default="auto")
    run(main, parser)
