"""Where a call's drafts are to come from. It is settled before the prompt's pass, and gives a drafter after it."""

import itertools
from dataclasses import dataclass
from typing import ClassVar

from tilegym.engine.drafts.checker import Checker
from tilegym.engine.drafts.drafter import Drafter
from tilegym.transformers.generation.request import Request
from tilegym.transformers.generation.rows import Result


@dataclass
class Source:
    longest: int  # the most tokens in a draft
    is_constant: bool  # whether every draft has that many
    reads_the_prompts_hidden: ClassVar[bool] = False

    def cost(self, request: Request, count: int) -> float:
        """Of a draft of `count` tokens, as `Costs` has it."""
        raise NotImplementedError

    def drafter(self, request: Request, first: Result, checker: Checker, widest: int) -> Drafter:
        """`first` is the prompt's result, and `checker` the model's."""
        raise NotImplementedError


def prompts_of(request: Request) -> list[list[int]]:
    """Without their padding, but for a last column of it: the model goes on from there too."""
    mask = request.mask[:, -request.input_ids.shape[1] :].tolist()
    rows = zip(request.input_ids.tolist(), mask, strict=True)
    return [[*itertools.compress(row[:-1], own), row[-1]] for row, own in rows]
