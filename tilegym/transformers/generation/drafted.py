"""The token loop with drafts, in two forms.

Usually the engine's `Rounds` choose the tokens, many at once and with no wait. Code that has to be called for one
token after another gets the plain loop instead, whose steps `_TokenByToken` answers from a check while the draft holds.
"""

from typing import Any

import torch
from torch import Tensor

from tilegym.engine.drafts.choice import Choice, Rules
from tilegym.engine.drafts.rounds import Drafts, Rounds
from tilegym.engine.drafts.tape import Tape
from tilegym.engine.sampling import NO_WARP
from tilegym.transformers.generation.loop import conclude, sample
from tilegym.transformers.generation.request import Request
from tilegym.transformers.generation.rows import Result, Rows
from tilegym.transformers.generation.sampling import for_many_places, sped_up, split_warp
from tilegym.transformers.generation.text import end_tokens, is_left_to_the_host, pad_token


def sample_with_drafts(model: Any, request: Request, rows: Rows, result: Result, drafts: Drafts, head: int) -> Any:
    """`head` is the number of logits."""
    config, device = request.config, drafts.checker.runner.device
    called = sped_up(request.processors)
    called, warp = split_warp(called) if config.do_sample else (called, NO_WARP)
    tape, processors = Tape(request.input_ids.to(device)), for_many_places(called, request.input_ids)
    shows_steps = config.return_dict_in_generate and (config.output_scores or config.output_logits)
    # A cache has the same columns for every row, and in those of a row that has ended, its padding.
    shows_steps = shows_steps or request.keeps_hidden or (request.shows_cache and len(tape.rows) > 1)
    is_called = request.runs_callers_code or not all(map(is_left_to_the_host, request.criteria))
    if processors is None or shows_steps or is_called or request.input_ids.device != device:
        return sample(model, request, _TokenByToken(request, rows, drafts, tape, Rules(head)), result)

    ends, start = end_tokens(request.criteria), request.input_ids.shape[1]
    pad, streamed = int(pad_token(request) or 0), start
    rounds = Rounds(drafts, tape, Rules(head, bool(config.do_sample), processors, warp), ends, request.steps + 1)
    for _ in rounds.run(result.logits):
        growing = [len(row) for row, left in zip(tape.rows, rounds.left, strict=True) if left]
        columns = min(growing, default=max(map(len, tape.rows)))
        if request.streamer is not None:
            for column in range(streamed, columns):
                tokens = [row[column] if column < len(row) else pad for row in tape.rows]
                request.streamer.put(torch.tensor(tokens, device="cpu"))
        streamed = columns
    rows.finish()
    return conclude(request, tape.tokens[:, :streamed].masked_fill(tape.span(0, streamed) >= tape.lengths, pad))


class _TokenByToken:
    """The rows keep in step, so a draft ends at the first token that is wrong in any of them."""

    runs_ahead = False

    def __init__(self, request: Request, rows: Rows, drafts: Drafts, tape: Tape, rules: Rules) -> None:
        self._checker, self._drafter, self._pace = drafts
        self._tape, self._rules, self._keeps_hidden = tape, rules, request.keeps_hidden
        self.finish, self.steps_done = rows.finish, 0
        self._ends, self._pad = end_tokens(request.criteria), int(pad_token(request) or 0)
        self._results: list[Tensor] = []  # of the last check
        self._guesses: list[list[int]] = []  # the rows' tokens at each place of its draft
        self._width = self._used = self._right = 0

    def advance(self, ids: Tensor) -> Result:
        self._right += self._guesses[self._used - 1 : self._used] == [ids[:, -1].tolist()]
        if self._right < self._used or self._used == self._width:
            self._check(ids)
        logits, *hidden = (result[:, self._used] for result in self._results)
        self._used += 1
        return Result(logits, hidden[0][:, :, None].clone().unbind(1) if self._keeps_hidden else None)

    def commit(self) -> None:
        self._checker.accept([1] * len(self._tape.rows))
        self.steps_done += 1

    def _check(self, ids: Tensor) -> None:
        tape = self._tape
        if self._used:
            self._pace.learn(len(self._guesses), [self._right])
        if self._used and self._drafter.reads_hidden:
            self._drafter.follow(self._results[1][:, :, -1], tape.unseen + self._used)
        if self._width > 1:
            self._drafter.accept([self._used] * len(ids))
        tape.extend(ids[:, len(tape.rows[0]) :].to(tape.tokens))
        self._width, self._used, self._right = self._pace.next_width(), 0, 0
        tape.make_room(self._width)
        guesses = self._drafter.draft(tape, self._width - 1, Choice(self._rules, tape, self._width))
        tokens = tape.read(-1, self._width)
        for own, row in zip(tokens, tape.rows, strict=True):
            if self._ends and (row[-1] == self._pad or row[-1] in self._ends):  # so it holds no other row back
                own[1:] = self._pad
        keeps_hidden = self._keeps_hidden or self._drafter.reads_hidden
        self._results = self._checker.run(tokens[:, :-1], tape.unseen, 0, keeps_hidden)
        self._guesses = tokens[:, 1 : 1 + guesses].T.tolist()
