"""The loop: draft, check, accept. A round is tensor work of fixed shapes, queued before the host has seen the last.

    device   | round 1 | round 2 | round 3 |
    host       queue 2   see 1, queue 3   see 2, queue 4

So the host reserves room as if the unseen round had accepted everything, and the device adds the true counts to the
lengths that the host sends. A row that has ended stays where it is, and accepts nothing.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tilegym.engine.drafts.checker import Checker
from tilegym.engine.drafts.choice import Choice, Rules
from tilegym.engine.drafts.drafter import Drafter
from tilegym.engine.drafts.pace import Pace
from tilegym.engine.drafts.tape import Tape
from tilegym.engine.sampling import NO_DISTRIBUTION
from tilegym.engine.transfers import to_device


class Drafts(NamedTuple):
    checker: Checker
    drafter: Drafter
    pace: Pace


class _Round(NamedTuple):
    width: int
    guesses: int
    news: Tensor  # on its way to the host. For each row: its count, the tokens chosen, the guesses, and what was sound
    arrival: torch.cuda.Event | None


class Rounds:
    def __init__(self, drafts: Drafts, tape: Tape, rules: Rules, ends: Collection[int], new_tokens: int) -> None:
        """A row ends with one of the `ends`, or after `new_tokens`."""
        self._checker, self._drafter, self._pace = drafts
        self._tape, self._rules, self._ends = tape, rules, ends
        self._end_tokens = to_device(list(ends), tape.tokens.device) if ends else None
        self._left = torch.full_like(tape.lengths, new_tokens)  # how many tokens each row may still get
        self.left = [new_tokens] * len(tape.rows)  # the same, as far as the host has seen

    def run(self, logits: Tensor) -> Iterator[None]:
        """From the prompts' last logits, `[B,V]`. It yields whenever the tape's `rows` have grown."""
        self._tape.make_room(1)
        first = self._accept(Choice(self._rules, self._tape, 1)(logits[:, None]), self._tape.read(0, 1), 0)
        self._see(first, is_step=False)
        self._tape.catch_up()
        yield
        unseen = None
        while any(self.left):
            width = self._pace.next_width()
            # Better to wait than to queue a round that may be for nothing.
            if unseen and (max(self.left) <= unseen.width or (width > 1 and self._drafter.needs_the_text)):
                self._see(unseen)
                self._tape.catch_up()
                unseen = None
                yield
                if not any(self.left):
                    return
            before, unseen = unseen, self._queue(width)
            if before:
                self._see(before)
                yield

    def _queue(self, width: int) -> _Round:
        tape = self._tape
        tape.make_room(width)
        choose = Choice(self._rules, tape, width)
        guesses = self._drafter.draft(tape, width - 1, choose)
        tokens = tape.read(-1, width)
        logits, *hidden = self._checker.run(tokens[:, :-1], tape.unseen, tape.most_unseen, self._drafter.reads_hidden)
        queued = self._accept(choose(logits), tokens[:, 1:], guesses)
        if hidden:
            self._drafter.follow(hidden[0][:, :, -1], tape.unseen)
        return queued

    def _accept(self, choice: tuple[Tensor, Tensor | None], drafted: Tensor, guesses: int) -> _Round:
        (chosen, is_sound), tape = choice, self._tape
        goes_on, width = chosen == drafted, chosen.shape[1]
        if self._end_tokens is not None:
            is_open = (chosen[:, :, None] != self._end_tokens).all(2)
            goes_on &= is_open
        counts = torch.minimum(1 + goes_on[:, :-1].cumprod(1).sum(1, keepdim=True), self._left)
        self._left = self._left - counts
        if self._end_tokens is not None:
            self._left *= is_open.gather(1, (counts - 1).clamp_(min=0))
        tape.write(0, chosen)
        tape.advance(counts, width)
        news = torch.cat((counts, chosen, drafted, *([] if is_sound is None else [is_sound])), 1)
        on_host = news.to("cpu", non_blocking=True)
        arrival = torch.cuda.current_stream(news.device).record_event() if news.is_cuda else None
        return _Round(width, guesses, on_host, arrival)

    def _see(self, queued: _Round, is_step: bool = True) -> None:
        width, guesses, news, arrival = queued
        if arrival is not None:
            arrival.synchronize()
        counts, chosen, drafted, sound = (x.tolist() for x in news.tensor_split((1, 1 + width, 1 + 2 * width), 1))
        counts = [count for (count,) in counts]
        if not all(all(own[:count]) for own, count in zip(sound, counts, strict=True)):
            raise RuntimeError(NO_DISTRIBUTION)
        rights = []
        for row, count in enumerate(counts):
            if count:
                self._tape.rows[row] += chosen[row][:count]
                self.left[row] = 0 if chosen[row][count - 1] in self._ends else self.left[row] - count
                rights.append(next((i for i in range(guesses) if chosen[row][i] != drafted[row][i]), guesses))
        if is_step:
            self._checker.accept(counts)
            self._pace.learn(guesses, rights)
        if width > 1:
            self._drafter.accept(counts)
