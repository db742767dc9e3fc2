"""The contests of `generate` with drafts against our own plain loop, in a whole call's wall time for each new token.

Random weights accept no real draft. So those rows draft and check in full, and then set how many guesses were right.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from tilegym.bench.contest import Contest, Function
from tilegym.bench.generation import fast_generate
from tilegym.bench.models import in_fp32, load_model, twin
from tilegym.bench.serving import logits_after, nearness
from tilegym.bench.timer import Batch, wall_us
from tilegym.engine.drafts.pace import Pace
from tilegym.engine.drafts.rounds import Rounds
from tilegym.transformers import patch

PEER = "plain"

_TO_COPY = """Repeat this text exactly:

The lighthouse keeper climbed the stairs every evening, trimmed the wick, and wrote the weather in a green book. In \
winter the supply boat came only twice, so he kept goats and grew potatoes behind the wall. His daughter learned to \
read from the labels on the oil drums, and later from the newspapers in which the lamp glasses were packed. She left \
for the mainland at sixteen, studied engineering, and wrote to him on the first Sunday of every month. When the \
light was made electric, it was she who came back with the plans. They argued for a week about where the cable \
should run, and in the end they laid it along the goats' path, which had never been washed away. He stayed on for a \
year to watch the new lamp turn by itself, and found that he still woke at midnight to wind a clock that was no \
longer there. Then he sold the goats to the pilot, packed the forty green books in a tea chest, and took a room \
above the harbour office. From its window he could see the light, eleven miles off, and every evening he wrote down \
the time at which it came on. The books are now in the county archive, where people who study storms ask for them \
more often than for anything else. The last entry says that the wind was light and from the west, that the sea was \
calm, and that the lamp was two minutes late."""


class Work(NamedTuple):
    model: str
    lookup: int | None = None  # the longest draft
    assistant: str | None = None
    acceptance: float | None = None  # of each guess. None for trained weights, which are asked to copy a text
    width: int | None = None  # of every check, if it is not to adapt


ROWS = {
    "generate/Qwen2-7B-check-8": Work("Qwen2-7B", lookup=7, acceptance=0.0, width=8),
    "generate/Qwen2-7B-lookup-never-right": Work("Qwen2-7B", lookup=10, acceptance=0.0),
    "generate/Qwen2-7B-assistant-set-to-75": Work("Qwen2-7B", assistant="Qwen2.5-0.5B", acceptance=0.75),
    "generate/SmolLM2-135M-lookup-copying": Work("HuggingFaceTB/SmolLM2-135M-Instruct", lookup=10),
}


def draft_contest(row: str) -> Contest:
    work = ROWS[row]
    stock = load_model(work.model)
    exact, prompt = in_fp32(twin(stock)), _prompt(work, stock)
    plain = functools.partial(fast_generate(twin(stock), prompt), do_sample=False)
    assistant = None if work.assistant is None else patch(load_model(work.assistant))
    ours = functools.partial(plain, prompt_lookup_num_tokens=work.lookup, assistant_model=assistant)

    def judged(generate: Function) -> Tensor:
        answer = generate()[0, prompt.shape[1] :]
        return nearness(logits_after(exact, prompt[0].tolist(), answer.tolist()), answer)

    def timed(generate: Function, is_checked: bool = False) -> None:
        """The check that the call was fast reads the whole model, and is no part of generating."""
        with _as_set(work):
            generate(is_checked=is_checked)

    def batch_of(generate: Function) -> Batch:
        for _ in range(2):  # then every width has its graph
            timed(generate, is_checked=True)
        return Batch(functools.partial(timed, generate), len(text[1]))

    text = prompt[0].tolist(), plain()[0, prompt.shape[1] :].tolist()
    pytorch = nearness(logits_after(exact, *text), logits_after(stock, *text).argmax(1))
    return Contest(
        row,
        "auto",
        ours,
        {PEER: lambda: plain},
        judged,
        exact=torch.ones_like(pytorch),
        pytorch=pytorch.to(stock.dtype),
        batch_of=batch_of,
        rounds=3,
        clock=wall_us,
    )


def _prompt(work: Work, model: Any) -> Tensor:
    if work.acceptance is not None:
        return torch.randint(model.config.vocab_size, (1, 128), device=model.device)
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(work.model)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": _TO_COPY}], add_generation_prompt=True)
    return torch.tensor([chat["input_ids"]], device=model.device)


@contextlib.contextmanager
def _as_set(work: Work) -> Iterator[None]:
    """The text is then junk, so it is checked in another call."""
    accept, chance = Rounds._accept, work.acceptance or 0.0

    def accept_by_chance(rounds: Rounds, choice: Any, drafted: Tensor, guesses: int) -> Any:
        is_wrong = torch.rand(drafted.shape, device=drafted.device) >= chance
        return accept(rounds, choice, choice[0] + is_wrong, guesses)

    with contextlib.ExitStack() as stack:
        if work.acceptance is not None:
            stack.enter_context(mock.patch.object(Rounds, "_accept", accept_by_chance))
        if work.width is not None:
            stack.enter_context(mock.patch.object(Pace, "next_width", return_value=work.width))
        yield
