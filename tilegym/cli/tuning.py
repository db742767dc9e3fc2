"""`tilegym tune` and `tilegym precompile`."""

import argparse
import contextlib
import functools
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from tilegym._files import BadInput
from tilegym._table import format_table
from tilegym.backend import assert_backend_available, get_current_backend
from tilegym.backend.selector import AUTO
from tilegym.cli.models import MODEL_HELP, config_of
from tilegym.configs import tables
from tilegym.transformers.families import family_of

_DTYPES = ("bfloat16", "float16", "float32")
_CARDS = ("sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120")


def add_tune(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help="an op or a benchmark row (default: all, or the model's)")
    parser.add_argument("--model", help=MODEL_HELP)
    parser.add_argument("--train", action="store_true", help="tune the model's training, and not its generation")
    parser.add_argument("--effort", choices=("quick", "full"), default="quick")
    parser.add_argument("--budget", type=_positive(float), default=600, metavar="SECONDS", help="default: %(default)s")
    parser.add_argument("--dtype", choices=_DTYPES, default="bfloat16")
    parser.add_argument(
        "--backend", action="append", default=[], help="look for configs of this one only; may be repeated"
    )
    parser.add_argument("--table", type=Path, metavar="FILE", help="add to this table, and not to the user's cache")
    parser.set_defaults(command=_tune)


def add_precompile(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("--batch", type=_positive(int), nargs="+", help="batch sizes (default: 1)")
    parser.add_argument("--max-prompt", type=_positive(int), metavar="TOKENS", help="default: 4096")
    parser.add_argument("--tilecpp", choices=_CARDS, help="build that backend's kernels instead; it needs no GPU")
    parser.add_argument("--dtype", choices=_DTYPES, default="bfloat16")
    parser.set_defaults(command=_precompile)


def _tune(arguments: argparse.Namespace) -> int:
    from tilegym.cases.of_model import ModelSizes
    from tilegym.tuning import search, trials, worker, workloads

    deadline, sizes = time.monotonic() + arguments.budget, None
    if AUTO in arguments.backend:
        raise BadInput(f"--backend: {AUTO!r} has no configs of its own; leave the option out to tune every backend")
    if arguments.train and arguments.model is None:
        raise BadInput("--train: expected --model; an op's training rows are tuned along with its others")
    if arguments.model is not None:
        with config_of(arguments.model) as config:
            from tilegym.transformers.support import weightless_model

            config, family = config.get_text_config(), family_of(weightless_model(config))
        if not family.has_uniform_layers:
            raise BadInput(f"--model: {family.name}'s layers are not all like Llama's; name the ops to tune instead")
        sizes = ModelSizes.of(config, tuple(family.window(config, layer) for layer in range(config.num_hidden_layers)))
    dtype = getattr(torch, arguments.dtype)
    request = workloads.Request(tuple(arguments.ops), sizes, dtype, arguments.effort, arguments.train)
    cases, gpu = request.cases(), _gpu(arguments.backend)
    path = arguments.table or tables.user_table(gpu)
    tables.save(path, gpu, [])  # so that a table which cannot be written to costs no search

    rows, unfinished = [], 0
    with contextlib.closing(worker.Worker(functools.partial(trials.Trials, request))) as process:
        searcher = search.Search(process, arguments.effort, tqdm.write)
        for index, case in enumerate(progress := tqdm(cases, unit="case")):
            progress.set_description(case.name)
            try:
                for entry in searcher.tune(index, deadline, arguments.backend):
                    tables.save(path, gpu, [entry])
                    times = ", ".join(f"{name} {took:.1f}" for name, took in entry.times_us.items())
                    rows.append((entry.key, next(iter(entry.backends), ""), times))
            except worker.Failed as failure:
                rows.append((case.name, "NOT TUNED", str(failure)))
                unfinished += 1
    print(f"{format_table(('kernel or bucket', 'auto takes', 'µs'), rows)}\nSaved in {path}")
    return int(unfinished > 0)


def _precompile(arguments: argparse.Namespace) -> int:
    if arguments.tilecpp is not None:
        return _precompile_tilecpp(arguments)
    arguments.batch, arguments.max_prompt = arguments.batch or [1], arguments.max_prompt or 4096
    with config_of(arguments.model) as config:
        from tilegym.transformers.support import support_of
        from tilegym.tuning import precompile

        if reason := support_of(config).off_the_engine:
            raise ValueError(f"only the fast generate can be compiled ahead, and {reason}")
    if (
        arguments.max_prompt > (limit := config.get_text_config().max_position_embeddings)
        and arguments.max_prompt > 4096
    ):
        raise BadInput(f"--max-prompt: the model has {limit} positions, got {arguments.max_prompt}")
    gpu = _gpu([get_current_backend()])
    model = precompile.hollow_model(config, getattr(torch, arguments.dtype), "cuda")
    for batch, length in tqdm(precompile.requests(arguments.batch, arguments.max_prompt), unit="request"):
        try:
            precompile.answer(model, batch, length)
        except torch.OutOfMemoryError as error:
            raise BadInput(f"{batch} prompts of {length} tokens do not fit this GPU; lower --max-prompt") from error
    print(f"Compiled {arguments.model} for {gpu}")
    return 0


def _precompile_tilecpp(arguments: argparse.Namespace) -> int:
    from tilegym.cases.of_model import ModelSizes
    from tilegym.tuning.precompile_tilecpp import precompile

    if arguments.batch or arguments.max_prompt:
        raise BadInput("--tilecpp: its kernels serve any length, so expected no --batch or --max-prompt")
    with config_of(arguments.model) as config:
        try:
            sizes = ModelSizes.of(config.get_text_config(), ())
        except AttributeError as error:
            raise ValueError(f"its config does not have sizes like Llama's: {error}") from error
    try:
        declined = precompile(sizes, getattr(torch, arguments.dtype), int(arguments.tilecpp.removeprefix("sm_")))
    except RuntimeError as error:  # nvcc is missing, or failed
        raise BadInput(str(error)) from error
    for refusal in declined:
        print(f"Left out {refusal}")
    print(f"Compiled tilecpp's kernels for {arguments.model} on {arguments.tilecpp}")
    return 0


def _gpu(backends: list[str]) -> str:
    if not torch.cuda.is_available():
        raise BadInput("this needs a GPU of the kind that will run the kernels, and PyTorch finds none")
    try:
        for backend in set(backends) - {AUTO}:
            assert_backend_available(backend)
    except ValueError as error:
        raise BadInput(str(error)) from error
    return torch.cuda.get_device_name()


def _positive(kind: Callable[[str], Any]) -> Callable[[str], Any]:
    def positive_number(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if 0 < (value := kind(text)) < math.inf:
                return value
        raise argparse.ArgumentTypeError(f"expected a positive {'integer' if kind is int else 'number'}, got {text!r}")

    return positive_number
