"""Compiling a model's kernels in parallel, by stepping through one layer of each kind with the launches left out."""

import itertools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from tilegym.engine.batch import Feed, bucket
from tilegym.engine.compiling import compile_together
from tilegym.engine.layers import Decoder, Layer
from tilegym.engine.runner import Runner
from tilegym.engine.sampling import choose

_PROMPT_TOKENS = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)  # in a step; kernels change at powers of two
_LENGTHS = (512, 2**16)  # a block table's width decides whether attention splits its keys


def rehearse(decoder: Decoder, rows: list[int], position: int) -> None:
    """For decoding with each count of `rows`, and for prompts of any length. RoPE is asked only for `position`."""
    sample = decoder._replace(layers=_one_of_each_kind(decoder.layers))
    runner = Runner(sample)
    # Decoding gets a graph's layout. None is captured, as no layout comes twice.
    runner.read, runner.graphs_chunks = lambda: sample, False
    tables = [cos for cos, _ in decoder.rotary(torch.tensor([position], device=runner.device))]

    def step(sequences: int, tokens_each: int) -> None:
        feeds = [Feed(runner.memory.new_sequence(), range(tokens_each)) for _ in range(sequences)]
        for feed in feeds:
            feed.sequence.adapter = 0
            feed.sequence.reserve(tokens_each)
        tokens = torch.zeros(sequences * tokens_each, dtype=torch.int64, device=runner.device)
        ropes = [(table.new_zeros((len(tokens), table.shape[1])),) * 2 for table in tables]
        (logits,) = runner.run(feeds, tokens, ropes)
        choose(logits)
        runner.memory.clear()

    def steps() -> None:
        for count, length in itertools.product({*map(bucket, rows)}, _LENGTHS):
            runner.longest = length
            step(count, 1)
        for tokens in _PROMPT_TOKENS:
            step(1, tokens)

    try:
        compile_together(steps)
    finally:
        runner.release()


def _one_of_each_kind(layers: tuple[Layer, ...]) -> tuple[Layer, ...]:
    """With the last, which runs on fewer tokens, and with those whose keys they use."""
    firsts: dict[Hashable, int] = {}
    for index, layer in enumerate(layers):
        mixer: Any = layer.mixer
        firsts.setdefault(_sizes(layer._replace(mixer=mixer._replace(layer=0))), index)
    chosen = {*firsts.values(), len(layers) - 1}
    return tuple(layers[index] for index in sorted(chosen | {layers[index].mixer.layer for index in chosen}))


def _sizes(value: Any) -> Hashable:
    if isinstance(value, tuple):
        return tuple(map(_sizes, value))
    return value.shape if isinstance(value, Tensor) else value
