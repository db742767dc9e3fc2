"""A step's tokens, flat, with no padding between sequences.

    tokens    a | b | c c c c c | d d d
              decodes   chunks

A sequence with one new token *decodes*; a *chunk* is any number of new tokens, such as a part of a prompt. All that
the device needs to know of them goes there in one copy. A graph has fixed sizes, so for one the batch is filled up to
a bucket, with tokens that belong to no sequence.

To check a draft, a batch of decodes is *widened* on the device. Each token of a sequence's draft is then a decode of
its own, with the same pages and a length that is one more.
"""

import dataclasses
import functools
import itertools
from array import array
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilegym.engine.memory import Memory
from tilegym.engine.pages import PAGE, SCRATCH, pages_for
from tilegym.engine.sequence import Sequence
from tilegym.engine.slots import NO_SLOT

_NARROWEST_TABLE = 32  # pages
_ALIGNMENT = 4  # int32s in 16 bytes


class Feed(NamedTuple):
    """A sequence's share of a step, for which it has reserved room."""

    sequence: Sequence
    positions: Collection[int]  # of each new token, for RoPE
    wants_logits: bool = True  # of its last token


class PageIndices(NamedTuple):
    """For one pool of pages."""

    table: Tensor  # `[decodes,N]`
    slots: Tensor  # where each token of the chunks is stored
    context: Tensor  # `[2,K]`: the page of each key that the chunks see, and its place there. Empty if all are new
    query_starts: Tensor  # `attention_varlen`'s offsets
    key_starts: Tensor


@dataclass(frozen=True)
class StepBatch:
    decodes: int
    positions: Tensor
    outputs: Tensor | None  # the tokens that need logits, unless all do
    adapters: Tensor | None  # each token's choice, if there is one to make
    lengths: Tensor  # of the decoding sequences, before this step
    pages: dict[int | None, PageIndices]  # by window
    sources: Tensor  # each sequence's slots, for recurrent layers
    targets: Tensor
    runs: tuple[tuple[int, int], ...]  # of neighbouring chunks that are equally long: how many, and how long
    width: int = 1  # how many decodes in a row are one sequence's

    @functools.cached_property
    def own_pages(self) -> tuple[Tensor, Tensor]:
        """For layers with no window: a table and lengths with which each decode sees only the page that it writes."""
        index = (self.lengths // PAGE).long()[:, None].expand(-1, _ALIGNMENT)
        return self.pages[None].table.gather(1, index), self.lengths % PAGE

    @property
    def has_chunks(self) -> bool:
        return self.decodes < self.positions.shape[0]

    def widened(self, width: int, skips: Tensor, trails: Tensor | None) -> "StepBatch":
        """With `width` tokens for each sequence, which start `skips` (`[B,1]`) tokens after its committed ones.

        `trails` has the slots of each sequence's states before the first of those and after each, `[B,width+1]`.
        """

        def repeated(x: Tensor) -> Tensor:
            return x if width == 1 else x[:, None].expand(-1, width, *x.shape[1:]).contiguous().flatten(0, 1)

        steps = skips.int() + torch.arange(width, dtype=torch.int32, device=skips.device)
        positions, lengths = ((x[:, None] + steps).flatten() for x in (self.positions, self.lengths))
        pages = {window: own._replace(table=repeated(own.table)) for window, own in self.pages.items()}
        changes: dict[str, Any] = {"positions": positions, "lengths": lengths, "pages": pages}
        if self.adapters is not None:
            changes["adapters"] = repeated(self.adapters)
        if trails is not None:
            changes["sources"], changes["targets"] = trails[:, :-1].flatten(), trails[:, 1:].flatten()
        return dataclasses.replace(self, decodes=self.decodes * width, width=width, **changes)


class Layout(NamedTuple):
    """How a `StepBatch` lies in its buffer. Batches with equal layouts can share a graph."""

    decodes: int
    tokens: int
    outputs: int
    windows: tuple[int | None, ...]
    runs: tuple[tuple[int, int], ...]
    sizes: tuple[tuple[Hashable, int], ...]

    def unpack(self, buffer: Tensor) -> StepBatch:
        parts, start = {}, 0
        for name, size in self.sizes:
            parts[name], start = buffer[start : start + size], start + size + -size % _ALIGNMENT
        pages = {}
        for window in self.windows:
            table, slots, context, *starts = (parts[name, window] for name in PageIndices._fields)
            context = torch.stack((context // PAGE, context % PAGE)).long() if len(context) else context.view(2, 0)
            table = table.view(self.decodes, len(table) // (self.decodes or 1))
            pages[window] = PageIndices(table, slots, context, *starts)
        outputs = None if self.outputs == self.tokens == self.decodes else parts["outputs"]
        states = parts["sources"], parts["targets"]
        return StepBatch(
            self.decodes,
            parts["positions"],
            outputs,
            parts.get("adapters"),
            parts["lengths"],
            pages,
            *states,
            self.runs,
        )

    def move_on(self, buffer: Tensor) -> None:
        """Make the buffer of a batch of decodes that of their next step, unless that changes `standing_of` them."""
        size = 2 * (self.decodes + -self.decodes % _ALIGNMENT)
        buffer[:size].add_(buffer[size : 2 * size])


def standing_of(feeds: list[Feed], steps: int) -> list[object]:
    """All that `pack` reads of some decodes, with their positions and lengths as they were so many steps ago."""
    standing: list[object] = []
    for sequence, (position,), wants_logits in feeds:
        standing += (position - steps, sequence.length - steps, wants_logits, sequence.adapter)
        for pages in sequence.pages:
            standing.append(pages.table.tobytes())
        for slot in sequence.slots:
            standing += (slot.source, slot.target)
    return standing


def count_decodes(feeds: list[Feed]) -> int:
    return next((index for index, feed in enumerate(feeds) if len(feed.positions) != 1), len(feeds))


def bucket(count: int) -> int:
    """Up to 8 the count itself, and then at most an eighth more, in multiples of 8."""
    step = max(2 ** (count - 1).bit_length() // 16, 8)
    return count if count <= 8 else -(-count // step) * step


def pack(feeds: list[Feed], memory: Memory, is_bucketed: bool, longest: int = 0) -> tuple[Layout, Tensor]:
    """The buffer is on the host. A batch in a bucket has decodes or chunks, and its table has room for `longest`."""
    rounded, doubled = (bucket, _power_of_2) if is_bucketed else (int, int)
    decodes, chunks = feeds[: (count := count_decodes(feeds))], feeds[count:]
    counts = [len(feed.positions) for feed in chunks]
    rows, chunk_tokens = rounded(count), rounded(sum(counts))
    ends = itertools.chain(range(1, count + 1), (count + end for end in itertools.accumulate(counts)))
    outputs = [end - 1 for end, feed in zip(ends, feeds, strict=True) if feed.wants_logits]
    output_rows = rounded(len(outputs))
    slots = [slot for feed in feeds for slot in feed.sequence.slots]

    parts: dict[Hashable, array[int]] = {
        "positions": _filled(itertools.chain.from_iterable(feed.positions for feed in feeds), rows + chunk_tokens, 0),
        "lengths": _filled([feed.sequence.length for feed in decodes], rows, 0),
        "growth": _filled([1] * count, rows + -rows % _ALIGNMENT, 0) * 2,  # of those two, for `move_on`
        "outputs": _filled(outputs, output_rows, 0),
        "sources": _filled([slot.source for slot in slots], rows if slots else 0, NO_SLOT),
        "targets": _filled([slot.target for slot in slots], rows if slots else 0, NO_SLOT),
    }
    if feeds[0].sequence.adapter is not None:
        choices = [feed.sequence.adapter or 0 for feed in feeds for _ in feed.positions]
        parts["adapters"] = _filled(choices, rows + chunk_tokens, -1)
    for index, pool in enumerate(memory.page_pools):
        tables = [feed.sequence.pages[index].table for feed in decodes]
        width = max(map(len, tables), default=0)
        if is_bucketed and tables:
            width = _power_of_2(max(width, pages_for(longest), _NARROWEST_TABLE))
        table = parts["table", pool.window] = array("i", [SCRATCH]) * (rows * width)
        for row, own in enumerate(tables):
            table[row * width : row * width + len(own)] = own
        places, context, query_starts, key_starts = _index_chunks(chunks, index)
        parts["slots", pool.window] = _filled(places, chunk_tokens, -1)
        parts["context", pool.window] = _filled(context, doubled(len(context)), SCRATCH)
        for name, starts in (("query_starts", query_starts), ("key_starts", key_starts)):
            parts[name, pool.window] = _filled(starts, doubled(len(starts) - 1) + 1, starts[-1])

    buffer = array("i")
    for part in parts.values():
        buffer += part
        buffer.extend([0] * (-len(part) % _ALIGNMENT))
    runs = tuple((len(list(run)), size) for size, run in itertools.groupby(counts)) if slots else ()
    sizes, windows = tuple((name, len(part)) for name, part in parts.items()), (x.window for x in memory.page_pools)
    layout = Layout(rows, rows + chunk_tokens, output_rows, tuple(windows), runs, sizes)
    return layout, torch.frombuffer(buffer, dtype=torch.int32)


def _index_chunks(chunks: list[Feed], pool: int) -> tuple[list[int], list[int], list[int], list[int]]:
    slots: list[int] = []
    context: list[int] = []
    query_starts, key_starts = [0], [0]
    has_past = any(feed.sequence.length for feed in chunks)
    for sequence, positions, _ in chunks:
        pages, start, stop = sequence.pages[pool], sequence.length, sequence.length + len(positions)
        slots += pages.slots(start, stop)
        if has_past:
            context += pages.slots(max(start + 1 - (pages.pool.window or stop), 0), stop)
        query_starts.append(len(slots))
        key_starts.append(len(context if has_past else slots))
    return slots, context, query_starts, key_starts


def _filled(values: "Collection[int] | itertools.chain[int]", size: int, filler: int) -> "array[int]":
    result = array("i", values)
    result.extend([filler] * (size - len(result)))
    return result


def _power_of_2(count: int) -> int:
    return count and 2 ** (count - 1).bit_length()
