"""The search: for each case, every backend's configs, and then the backends against each other.

A round tries each option of each axis on the best config so far, and then the best of all axes together. `quick` is one
round, and `full` goes on while a round gains. The leaders are then timed again, in turns, against the rule's config
and the one that is stored, so tuning again loses nothing.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tilegym._versions import backend_stamp
from tilegym.configs.rules import as_fields
from tilegym.configs.tables import Entry
from tilegym.tuning.trials import Contender, Knob, Survey
from tilegym.tuning.worker import Failed, Worker

MARGIN = 1.015  # a gain within the noise would only cost compiles
TRIAL_S, COMPILE_S = 60.0, 300.0  # after which the worker counts as hung

_FINALISTS = 3
_REPLAYED_UP_TO = 64  # tokens


class Search:
    """`note` is told what happens. Between cases the search keeps the configs that it has found."""

    def __init__(self, worker: Worker, effort: str, note: Callable[[str], None]) -> None:
        self._worker, self._rounds, self._note = worker, 1 if effort == "quick" else 5, note
        self._found: dict[str, Any] = {}

    def tune(self, index: int, deadline: float, backends: Sequence[str] = ()) -> Iterator[Entry]:
        """It looks for configs of the given `backends`, or of all, and then ranks all. Past the deadline it raises."""
        _check_time(deadline)
        survey: Survey = self._worker.call(COMPILE_S, "survey", index)
        for backend, knobs in survey.knobs.items():
            for knob in knobs if not backends or backend in backends else ():
                if knob.key not in self._found and (entry := self._turn(index, backend, knob, deadline)):
                    yield entry
                _check_time(deadline)
        if survey.bucket is not None:
            yield self._rank(index, survey.bucket, list(survey.knobs))

    def _turn(self, index: int, backend: str, knob: Knob, deadline: float) -> Entry | None:
        times: dict[Any, float | None] = {}

        def contender(config: Any) -> Contender:
            return backend, self._found | {knob.key: config}

        def measure(configs: list[Any]) -> None:
            fresh = [config for config in dict.fromkeys(configs) if config not in times]
            with contextlib.suppress(Failed):
                self._worker.call(COMPILE_S, "compile", index, list(map(contender, fresh)))
            for config in fresh:
                if config in (knob.default, knob.stored) or time.monotonic() < deadline:
                    times[config] = self._time(index, contender(config), f"{knob.key}: {config}")

        def leaders(configs: Any) -> list[Any]:
            return sorted((x for x in dict.fromkeys(configs) if times.get(x) is not None), key=lambda x: times[x] or 0)

        best = knob.stored
        for _ in range(self._rounds):
            steps = [[axis.apply(best, changes) for changes in axis.options] for axis in knob.axes]
            measure([knob.default, best, *(config for step in steps for config in step)])
            together = best
            for axis, step in zip(knob.axes, steps, strict=True):
                if (leader := next(iter(leaders([best, *step])), best)) != best:
                    together = axis.apply(together, axis.options[step.index(leader)])
            measure([together])
            previous, best = best, next(iter(leaders(times)), best)
            if best == previous or time.monotonic() > deadline:
                break

        finalists = list(
            dict.fromkeys([*leaders([knob.default]), *leaders([knob.stored]), *leaders(times)[:_FINALISTS]])
        )
        if not finalists:
            return None
        final = self._worker.call(COMPILE_S, "race", index, list(map(contender, finalists)), 15)
        winner = _order(final)[0]
        self._found[knob.key] = finalists[winner]
        shown = {"rule": final[0]} if finalists[0] == knob.default else {}
        stamps = {backend: backend_stamp(backend)}
        return Entry(knob.key, stamps, shown | {"best": final[winner]}, as_fields(finalists[winner]))

    def _rank(self, index: int, bucket: str, backends: list[str]) -> Entry:
        """By time on the device. But a call on more tokens than a decoding step is not replayed in a graph, so there
        no backend goes ahead of the rule's choice if the host would need longer to launch it than that one takes."""
        alone = {name: self._time(index, (name, self._found), f"{bucket} on {name}") for name in backends}
        sound = {name: took for name, took in alone.items() if took is not None}
        if not sound:
            raise Failed("no backend gave a right result")
        close = [name for name, took in sound.items() if took < 1.3 * min(sound.values())]
        again = self._worker.call(COMPILE_S, "race", index, [(name, self._found) for name in close], 20)
        times = sound | dict(zip(close, again, strict=True))
        costs = list(times.values())
        if int(bucket.split()[2].partition("x")[0]) > _REPLAYED_UP_TO:
            on_host = [self._worker.call(TRIAL_S, "host_time", index, name) for name in times]
            bar = max(costs[0], on_host[0])
            costs = [max(took, costs[0]) if host > bar else took for took, host in zip(costs, on_host, strict=True)]
        ranking = tuple(list(times)[place] for place in _order(costs))
        return Entry(bucket, {name: backend_stamp(name) for name in ranking}, times, backends=ranking)

    def _time(self, index: int, contender: Contender, label: str) -> float | None:
        try:
            return self._worker.call(TRIAL_S, "race", index, [contender], 3)[0]
        except Failed as failure:
            self._note(f"left out {label}: {failure}")
            return None


def _check_time(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise Failed("the time budget was spent")


def _order(times: list[float]) -> list[int]:
    """Fastest first. The first is the rule's choice, and has to be beaten by the margin."""
    return sorted(range(len(times)), key=lambda place: times[place] * (MARGIN if place else 1))
