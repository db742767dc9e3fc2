"""What to tune. Cases do not pickle, so the worker is sent the request and lists them again."""

import dataclasses
from collections.abc import Sequence

import torch

from tilegym._files import BadInput
from tilegym.cases import CASES, Case
from tilegym.cases.of_model import ModelSizes, decoding_cases, prompt_cases

# By effort: batches to decode, and tokens of a prompt. Each is a size class of its own.
_BATCHES = {"quick": (1,), "full": (1, 16, 64)}
_PROMPTS = {"quick": (4096,), "full": (256, 1024, 4096, 16384)}


@dataclasses.dataclass(frozen=True)
class Request:
    names: tuple[str, ...] = ()  # of ops or of benchmark rows
    model: ModelSizes | None = None
    dtype: torch.dtype = torch.bfloat16
    effort: str = "quick"
    trains: bool = False

    def cases(self) -> list[Case]:
        """In order of importance, as the time may run out."""
        cases = _named(self.names) if self.names or self.model is None else []
        if self.model is not None:
            for batch in () if self.trains else _BATCHES[self.effort]:
                cases += decoding_cases(self.model, batch)
            for tokens in _PROMPTS[self.effort]:
                cases += prompt_cases(self.model, tokens, self.trains)
        return [dataclasses.replace(case.in_dtype(self.dtype), measures_memory=False) for case in cases]


def _named(names: Sequence[str]) -> list[Case]:
    chosen = {name: [case for case in CASES if name in (case.op, case.name)] for name in names}
    if unknown := [name for name, cases in chosen.items() if not cases]:
        ops = ", ".join(dict.fromkeys(case.op for case in CASES))
        raise BadInput(f"nothing is called {unknown[0]!r}; expected --model, a benchmark row, or one of {ops}")
    return list({case.name: case for cases in chosen.values() for case in cases}.values()) or list(CASES)
