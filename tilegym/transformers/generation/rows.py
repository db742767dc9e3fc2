"""The rows of one call of `generate`, as sequences on the engine."""

import contextlib
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilegym.backend.launching import for_any_length
from tilegym.engine.batch import Feed
from tilegym.engine.drafts.checker import Checker
from tilegym.engine.mixers import Rope
from tilegym.engine.prompts import Prompt, prefill
from tilegym.engine.sequence import Sequence
from tilegym.engine.transfers import to_device
from tilegym.transformers.generation.caches import Loan
from tilegym.transformers.generation.prefill import (
    distinct_prompts,
    last_hidden_states,
    suits_the_engine,
    undone_on_failure,
    without_checkpointing,
)
from tilegym.transformers.generation.request import Request, new_cache_obstacle
from tilegym.transformers.generation.state import Engine

_SPARE_STATE_BYTES = 2**27  # the most to spend on a second copy of recurrent states, only to run ahead
_HELD_TWICE_BYTES = 192 * 2**20  # a larger pool is freed as the cache is copied out of it
LONGEST_FORESEEN = 1024  # new tokens that a first graph has room for in its block table


class Result(NamedTuple):
    logits: Tensor  # `[B,V]`, good until the next step
    hidden_states: tuple[Tensor, ...] | None = None
    last_hidden: Tensor | None = None  # `[B,N,hidden]`: what the head would read for each of the prompt's new tokens


class Rows:
    """Call `start`, then `advance` and `commit` in turn, and `finish` or `abandon`."""

    def __init__(self, model: Any, engine: Engine, request: Request) -> None:
        self._model, self._engine, self._request = model, engine, request
        self._runner, self._memory, traits = engine.runner, engine.runner.memory, engine.traits
        self._is_cache_wanted = request.shows_cache or request.runs_callers_code
        self._loan = Loan(request.cache, self._memory, traits, self._is_cache_wanted)
        self._sequences = list(map(self._new_sequence, range(len(request.mask))))
        self._columns = 0  # of the mask, that the sequences hold
        self._padding: int | None = None  # with drafts: the columns beyond the first sequence's length
        self._last_positions: list[int] = request.positions[0, :, -1].tolist()
        self.steps_done = 0

        state_bytes = len(self._sequences) * sum(pool.block_bytes for pool in self._memory.slot_pools)
        # Only the caller's own cache outlives a failure, so that one is always worth a second copy of its states.
        self._is_undoable = request.has_own_cache or (self._is_cache_wanted and state_bytes <= _SPARE_STATE_BYTES)
        # Dynamic RoPE remembers the longest text that it has seen.
        leaves_a_trace = traits.rope_scaling == "dynamic" or request.passes(traits.recomputes_after)
        # Whether a step may be queued that might not be wanted.
        self.runs_ahead = not leaves_a_trace and (self._is_undoable or not self._is_cache_wanted)

    def start(self) -> Result:
        """The prompt's pass. If it fails, the cache holds what it held before."""
        request = self._request
        lengths = request.mask.sum(1).tolist()
        self._runner.longest = max(lengths) + min(request.steps, LONGEST_FORESEEN)
        is_ours = suits_the_engine(request, self._engine)
        # transformers' pass writes to the cache, which has to be given back before that can be undone.
        with contextlib.nullcontext() if is_ours else undone_on_failure(request.cache):
            try:
                result = self._start_on_the_engine() if is_ours else self._start_on_the_model()
                if request.steps:
                    self._memory.expect((), [length + request.steps for length in lengths], self._spare_bytes)
            except BaseException:
                self.abandon()
                raise
        return result

    def advance(self, ids: Tensor) -> Result:
        """Queue the step for the last column of `ids`."""
        if ids.shape[1] - 1 == self._engine.traits.recomputes_after:
            return self._recompute(ids)
        shift = self.steps_done + 1
        feeds = [Feed(x, (last + shift,)) for x, last in zip(self._sequences, self._last_positions, strict=True)]
        for sequence in self._sequences:
            sequence.reserve(1, self._is_undoable)
        if not self.steps_done:  # before there is a graph to lose
            self._memory.grow(to_the_hints=True)
        ropes = self._ropes([position for feed in feeds for position in feed.positions])
        logits, *hidden = self._runner.run(feeds, ids[:, -1], ropes, self._request.keeps_hidden)
        return Result(logits, hidden[0][:, :, None].clone().unbind(1) if hidden else None)

    def commit(self) -> None:
        self._columns, self.steps_done = self._columns + 1, self.steps_done + 1  # first, for `_committed_mask`
        for sequence in self._sequences:
            sequence.commit()

    def checker(self, room: int) -> Checker:
        """For steps with drafts, in place of `advance` and `commit`. They reach up to `room` tokens past the end."""
        offsets = [last + 1 - x.length for x, last in zip(self._sequences, self._last_positions, strict=True)]
        final = [sequence.length + self._request.steps + room for sequence in self._sequences]
        for sequence in self._sequences:  # before there is a graph to lose
            sequence.reserve_draft(room)
        self._padding = self._columns - self._sequences[0].length
        self._runner.longest += room
        self._memory.expect((), final, self._spare_bytes)
        self._memory.grow(to_the_hints=True)
        return Checker(self._runner, self._sequences, offsets, self._engine.traits.vocabulary)

    def reorder(self, rows: list[int]) -> None:
        """Row i continues from `rows[i]`, which had the same prompt."""
        old, self._sequences = self._sequences, [self._sequences[row].fork() for row in rows]
        for sequence in old:
            sequence.release()

    def finish(self, is_cache_needed: bool = False, frees: bool = False) -> None:
        """Give the cache back, with the committed steps in it, if anyone will see it."""
        if is_cache_needed or self._request.shows_cache:
            if frees := frees or self._runner.nbytes > _HELD_TWICE_BYTES:
                self._runner.graphs.clear()
            self._loan.give_back(self._sequences, self._committed_mask(), frees)

    def abandon(self) -> None:
        """The same after a failure, which may have been a lack of memory."""
        if not (self._columns and self._request.shows_cache):  # with no columns, the cache is as it was
            return
        try:
            self.finish(frees=True)
        except BaseException:
            self._loan.forfeit()
            raise

    @property
    def _spare_bytes(self) -> int:
        """Stock needs this for its MLP during the prefill, so a call that fits there has it to spare afterwards."""
        tokens = self._request.mask[:, self._request.new].numel()
        return 3 * tokens * self._engine.traits.mlp_width * self._runner.dtype.itemsize

    def _mask(self, columns: int) -> Tensor:
        return F.pad(self._request.mask, (0, columns - self._request.mask.shape[1]), value=True)

    def _committed_mask(self) -> Tensor:
        """One assignment moves it on, before any state moves. So a step counts for all rows or for none."""
        return self._mask(self._columns if self._padding is None else self._padding + self._sequences[0].length)

    def _borrow(self, columns: int) -> None:
        self._engine.verify()
        mask, lengths = self._mask(columns), self._request.mask.sum(1).tolist()
        self._memory.expect(lengths, [length + self._request.steps for length in lengths])
        for sequence, length in zip(self._sequences, mask.sum(1).tolist(), strict=True):
            sequence.start_at(length)
        self._columns = columns
        self._loan.take(self._sequences, mask)

    def _start_on_the_model(self) -> Result:
        request, model = self._request, self._model
        self._engine.verify()
        if request.has_passed(limit := self._engine.traits.drops_cache_after):
            raise new_cache_obstacle(limit)
        keeps = request.keeps_last_hidden
        with without_checkpointing(model), for_any_length(), last_hidden_states(model, keeps) as chunks:
            outputs = model._prefill(request.input_ids, request.config, dict(request.model_kwargs))
        self._borrow(request.mask.shape[1])
        hidden_states = outputs.hidden_states if request.keeps_hidden else None
        return Result(outputs.logits[:, -1], hidden_states, torch.cat(chunks, 1) if chunks else None)

    def _start_on_the_engine(self) -> Result:
        request, new = self._request, self._request.new
        tokens = (
            request.input_ids
            if request.embeddings is None
            else request.embeddings.to(self._runner.device, self._runner.dtype)
        )
        if request.cached:
            self._borrow(request.cached)
        else:
            self._loan.take_empty()
        return self._prefill(tokens[:, new], request.mask[:, new], request.positions[0, :, new], not request.cached)

    def _recompute(self, ids: Tensor) -> Result:
        """Phi-3 switches to its long RoPE for all of the text."""
        given = self._request.positions[0]
        generated = given[:, -1:] + torch.arange(1, ids.shape[1] - given.shape[1] + 1, device="cpu")
        return self._prefill(ids, self._mask(ids.shape[1]), torch.cat((given, generated), 1), True)

    def _prefill(self, tokens: Tensor, mask: Tensor, positions: Tensor, starts_anew: bool) -> Result:
        """It works on other sequences, so that a failure leaves the rows as they were."""
        request, memory = self._request, self._memory
        groups = (request.adapters or [0] * len(mask)) if starts_anew else list(range(len(mask)))
        prompts = distinct_prompts(tokens, mask, positions, self._engine.traits.vocabulary, groups)
        rows = dict(zip(prompts.of_row, range(len(mask)), strict=True)).values()  # one of each prompt's
        sequences = list(map(self._new_sequence, rows)) if starts_anew else self._forks()
        lengths = [sequence.length + len(own) for sequence, own in zip(sequences, prompts.positions, strict=True)]
        memory.expect(lengths, [lengths[index] + request.steps for index in prompts.of_row])
        chunk = request.config.prefill_chunk_size
        step_tokens = min(self._runner.step_tokens, chunk * len(mask)) if chunk else self._runner.step_tokens
        ropes = self._ropes([position for own in prompts.positions for position in own])
        logits = prefill(
            self._runner, list(map(Prompt, sequences, prompts.positions)), prompts.tokens, ropes, step_tokens
        )
        result = Result(logits if len(sequences) == len(mask) else logits[prompts.of_row])
        self._engine.verify()
        forks, columns = [sequences[index].fork() for index in prompts.of_row], request.mask.shape[1]
        old, self._sequences, self._columns = self._sequences, forks, max(self._columns, columns)
        for sequence in (*old, *sequences):
            sequence.release()
        return result

    def _new_sequence(self, row: int) -> Sequence:
        sequence, adapters = self._memory.new_sequence(), self._request.adapters
        sequence.adapter = None if adapters is None else adapters[row]
        return sequence

    def _forks(self) -> list[Sequence]:
        return [sequence.fork() for sequence in self._sequences]

    def _ropes(self, positions: list[int]) -> list[Rope]:
        """Tables that depend on the largest position are made here, for all the tokens at once."""
        if not self._engine.traits.rope_scaling:
            return []
        return self._engine.verify().rotary(to_device(positions, self._runner.device))
