"""A smaller model drafts, on an engine of its own.

It never reads the last token of its own draft, so after a draft that was all right it lacks two tokens, and otherwise
one. It reads the last two in either case. Its sequences are then always one token shorter than the model's, and accept
the same counts, so it has no need to wait for them.
"""

from collections.abc import Sequence as Items

import torch

from tilegym.engine.drafts.checker import Checker
from tilegym.engine.drafts.choice import Choice
from tilegym.engine.drafts.drafter import Drafter
from tilegym.engine.drafts.tape import Tape
from tilegym.engine.prompts import Prompt, prefill


class Assistant(Drafter):
    def __init__(self, checker: Checker, prompts: list[list[int]], columns: int) -> None:
        """Its sequences are empty. `prompts` are the tape's first `columns`, without their padding."""
        self._checker, self._prompts, self._columns = checker, prompts, columns
        self.needs_the_text = True  # at first, and after rounds with no draft

    def draft(self, tape: Tape, count: int, choose: Choice) -> int:
        was_resting, self.needs_the_text = self.needs_the_text, not count
        if not count:
            return 0
        if was_resting:
            self._catch_up(tape)
        tokens, skipped = tape.read(-2, 0), 0
        for place in range(count):
            (logits,) = self._checker.run(tokens, tape.unseen + skipped, tape.most_unseen + skipped)
            skipped += tokens.shape[1]
            tokens, _ = choose(logits[:, -1:], place)
            tape.write(place, tokens)
        return count

    def accept(self, counts: Items[int]) -> None:
        self._checker.accept(counts)

    def _catch_up(self, tape: Tape) -> None:
        runner, prompts, tokens = self._checker.runner, [], []
        for sequence, prompt, row in zip(self._checker.sequences, self._prompts, tape.rows, strict=True):
            if missing := (prompt + row[self._columns :])[sequence.length : -2]:
                sequence.rollback()
                prompts.append(Prompt(sequence, range(sequence.length, sequence.length + len(missing))))
                tokens += missing
        if prompts:
            known = torch.tensor(tokens, device="cpu").clamp_(0, self._checker.vocabulary - 1)
            prefill(runner, prompts, known, [], runner.step_tokens)
            runner.memory.grow(to_the_hints=True)
