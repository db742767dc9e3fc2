"""Running steps of one model: as a CUDA graph where launching would take longer than the kernels, else eagerly."""

import itertools
from collections.abc import Callable, Hashable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tilegym.backend.launching import for_any_length
from tilegym.engine.batch import Feed, Layout, StepBatch, count_decodes, pack, standing_of
from tilegym.engine.graphs import Function, Graphs
from tilegym.engine.layers import Decoder
from tilegym.engine.memory import Memory, Store
from tilegym.engine.mixers import Rope
from tilegym.engine.ropes import RopeTables
from tilegym.engine.slots import NO_SLOT
from tilegym.engine.step import forward
from tilegym.engine.transfers import pinned_for, to_device

MOST_GRAPHED_ROWS = 1024
MOST_GRAPHED_PROMPT = 512  # tokens


class Runner:
    """It holds no weights. `read` gives the decoder, and is not called for a prompt that a graph serves."""

    def __init__(self, decoder: Decoder) -> None:
        self.device, self.dtype = decoder.norm.weight.device, decoder.norm.weight.dtype
        self._needs = _needs_of(decoder)
        self.memory, self.graphs = Memory(self._needs[0], self.device), Graphs(self.device, self.dtype)
        self.read: Callable[[], Decoder] | None = None
        self.graphs_decodes = self.graphs_chunks = self.device.type == "cuda"
        self.variant = 0  # the caller's number for the decoder, if several take turns; each has graphs of its own
        self.longest = 0  # a hint: the length to which graphs should last
        self.step_tokens = 8192 if self.device.type == "cuda" else 1024
        self._tables, self._moves = RopeTables(), (0, 0)
        self._sent: tuple[Hashable, list[object]] | None = None  # the last step's kind and standing, if it only decoded
        self._steps = 0  # how often the device has moved that batch on

    @property
    def nbytes(self) -> int:
        return self.memory.nbytes + self.graphs.nbytes + self._tables.nbytes

    def run(
        self, feeds: list[Feed], tokens: Tensor, ropes: Sequence[Rope] = (), keeps_hidden: bool = False
    ) -> list[Tensor]:
        """Queue a step, whose results are good until the next. The caller then commits it or rolls it back.

        `tokens` has those of every feed in turn; see `step.forward`. A step that fails rolls itself back.
        """
        try:
            return self._run(feeds, tokens, ropes, keeps_hidden, self._suits_a_graph(feeds, tokens.shape[0]))
        except BaseException:
            for feed in feeds:
                feed.sequence.rollback()
            raise

    def check(self, feeds: list[Feed], tokens: Tensor, skips: Tensor, keeps_hidden: bool = False) -> list[Tensor]:
        """Queue a step of drafts, `tokens` `[B,W]`, and return `[B,W,...]` of each result of `run`.

        The feeds are decodes, with room for a draft. Row i starts `skips[i, 0]` tokens after its feed: the host need
        not know yet how much of the step before was accepted.
        """

        looks_up = self.graphs_decodes and self._has_tables_for(feeds)

        def step(batch: StepBatch, tokens: Tensor) -> list[Tensor]:
            assert self.read is not None
            ropes = self._tables.at(batch.positions) if looks_up else []
            return forward(self.read(), batch, self.memory, tokens.flatten(), ropes, keeps_hidden)

        results = self.run_widened(("check", keeps_hidden, looks_up), step, feeds, tokens.shape[1], skips, tokens)
        return [result.unflatten(0, tokens.shape) for result in results]

    def run_widened(
        self, name: Hashable, work: Function, feeds: list[Feed], width: int, skips: Tensor, *inputs: Tensor
    ) -> list[Tensor]:
        """`work(batch, *inputs)`, in a graph for each `name`. Inputs have a row for each feed, and results `width`."""
        count, has_trails = len(feeds), bool(self.memory.slot_pools)
        is_graphed = self.graphs_decodes and count * width <= MOST_GRAPHED_ROWS
        self._prepare()
        layout, buffer = self._pack(feeds, is_graphed)

        def filled_up(x: Tensor, filler: int = 0) -> Tensor:  # a graph's input would keep an earlier step's rows
            return x if count == layout.decodes else F.pad(x, (0, 0, 0, layout.decodes - count), value=filler)

        def step(buffer: Tensor, skips: Tensor, *rest: Tensor) -> list[Tensor]:
            batch = layout.unpack(buffer).widened(width, skips, rest[-1] if has_trails else None)
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False), for_any_length():
                return work(batch, *rest[: len(inputs)])

        given = [buffer, *map(filled_up, (skips, *inputs))]
        if has_trails:
            given.append(filled_up(_trails(feeds, width, skips), NO_SLOT))
        if is_graphed:
            results = self.graphs.run((self.variant, layout, name, width), step, given, list(map(len, given)))
        else:
            results = step(*(x.to(self.device, non_blocking=True) for x in given))
        return [result[: count * width] for result in results]

    def suits(self, decoder: Decoder) -> bool:
        return _needs_of(decoder) == self._needs

    def release(self) -> None:
        """Give the device all its memory back. No sequence is valid afterwards."""
        self.graphs.clear()
        self._tables.clear()
        self.memory.clear(frees=True)

    def _suits_a_graph(self, feeds: list[Feed], tokens: int) -> bool:
        if tokens == len(feeds):
            return self.graphs_decodes and tokens <= MOST_GRAPHED_ROWS
        is_prompt = count_decodes(feeds) == 0 and not self.memory.slot_pools
        return self.graphs_chunks and is_prompt and tokens <= MOST_GRAPHED_PROMPT

    def _run(
        self, feeds: list[Feed], tokens: Tensor, ropes: Sequence[Rope], keeps_hidden: bool, is_graphed: bool
    ) -> list[Tensor]:
        goes_on = is_graphed and tokens.shape[0] == len(feeds)  # so the next step may well be the same, a token later
        looks_up = goes_on and not ropes and self._has_tables_for(feeds)
        self._prepare()
        kind = (self.variant, tokens.ndim, len(ropes), keeps_hidden, looks_up)
        inputs = (tokens, *itertools.chain.from_iterable(ropes))
        sent, self._sent = self._sent, None
        if goes_on and sent and self.graphs.can_repeat and sent == (kind, standing_of(feeds, self._steps)):
            results = self.graphs.repeat(inputs)
            self._sent, self._steps = sent, self._steps + 1
            return _wanted(results, feeds)

        layout, buffer = self._pack(feeds, is_graphed)

        def step(buffer: Tensor, tokens: Tensor, *tables: Tensor) -> list[Tensor]:
            assert self.read is not None
            batch = layout.unpack(buffer)
            ropes = self._tables.at(batch.positions) if looks_up else list(zip(tables[::2], tables[1::2], strict=True))
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False), for_any_length():
                results = forward(self.read(), batch, self.memory, tokens, ropes, keeps_hidden)
            if goes_on:
                layout.move_on(buffer)
            return results

        if not is_graphed and self.device.type == "cpu":
            with torch.inference_mode():  # a CPU step is many small ops, and this spares each autograd's bookkeeping
                results = step(buffer, *(x.cpu() for x in inputs))
            return [result.clone() for result in results]  # which a caller may change in place
        if not is_graphed:
            return step(*(x.to(self.device, non_blocking=True) for x in (buffer, *inputs)))
        rows = (len(buffer), *[layout.tokens] * len(inputs))
        results = self.graphs.run((kind, layout), step, (buffer, *inputs), rows)
        if goes_on:
            self._sent, self._steps = (kind, standing_of(feeds, 0)), 1
        return _wanted(results, feeds)

    def _has_tables_for(self, decodes: list[Feed]) -> bool:
        assert self.read is not None
        positions = [position for _, (position,), _ in decodes]
        room = max([feed.sequence.reserved for feed in decodes])
        return self._tables.prepare(self.read(), min(positions), max(positions) + room - 1)

    def _prepare(self) -> None:
        self.memory.prepare()
        if self._moves != (moves := (self.memory.moves, self._tables.moves)):
            self.graphs.clear()
            self._moves = moves

    def _pack(self, feeds: list[Feed], is_graphed: bool) -> tuple[Layout, Tensor]:
        self._sent = None
        layout, buffer = pack(feeds, self.memory, is_graphed, self.longest)
        return layout, pinned_for(self.device, buffer)


def _wanted(results: list[Tensor], feeds: list[Feed]) -> list[Tensor]:
    count = sum([feed.wants_logits for feed in feeds])
    return [result if result.shape[0] == count else result[:count] for result in results]


def _trails(feeds: list[Feed], width: int, skips: Tensor) -> Tensor:
    rows = [[slot.source, *slot.trail] for feed in feeds for slot in feed.sequence.slots]
    longest = max(map(len, rows))
    whole = torch.tensor([row + [NO_SLOT] * (longest - len(row)) for row in rows], dtype=torch.int32, device="cpu")
    return to_device(whole, skips.device).gather(1, skips + torch.arange(width + 1, device=skips.device))


def _needs_of(decoder: Decoder) -> tuple[list[Store], torch.device, torch.dtype]:
    weight = decoder.norm.weight
    return (
        [store for layer in decoder.layers for store in layer.mixer.stores(weight.dtype)],
        weight.device,
        weight.dtype,
    )
