"""Holding results against thresholds. Each is a ratio of times from one run, so clocks and hosts matter little."""

import statistics
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from tilegym import _files as files
from tilegym._files import BadInput, Record
from tilegym.bench.results import Positive, Results, Row, Timing

SHIPPED = Path(__file__).parent / "thresholds"

Names = Annotated[list[str], Meta(min_length=1)]


class Rule(Record, frozen=True):
    """The least cost among `peers` over ours, as a geometric mean over `rows`, is at least `at_least`.

    A rule on the "ceiling" has no peers: it is about the share of the GPU's measured peak that we reach.
    """

    rows: Names
    backend: str
    at_least: Positive
    peers: list[str] = []  # noqa: RUF012 (msgspec copies it)
    measure: Literal["time", "memory", "ceiling"] = "time"

    def __post_init__(self) -> None:
        if bool(self.peers) == (self.measure == "ceiling"):
            raise ValueError(f"a rule on {self.measure} takes {'no peers' if self.peers else 'at least one peer'}")


class Thresholds(Record, frozen=True, tag="tilegym-thresholds", tag_field="format"):
    version: int
    gpus: Names
    rules: Annotated[list[Rule], Meta(min_length=1)]


@dataclass(frozen=True)
class Verdict:
    subject: str
    speed_up: float | None
    at_least: float | None
    problem: str | None


def check(
    results_path: Path, thresholds_path: Path | None = None, ops: Collection[str] = (), backends: Collection[str] = ()
) -> list[Verdict]:
    """A verdict per rule, and one for any other row that failed or was wrong. The last two keep only their rules."""
    results = files.read(results_path, Results)
    thresholds = _shipped(results.gpu) if thresholds_path is None else files.read(thresholds_path, Thresholds)
    if results.gpu not in thresholds.gpus:
        raise BadInput(
            f"{thresholds_path}: these are for {thresholds.gpus}, and {results_path} is from {results.gpu!r}"
        )
    rules = [rule for rule in thresholds.rules if not backends or rule.backend in backends]
    if unjudged := sorted(set(backends) - {rule.backend for rule in rules}):
        choices = ", ".join(dict.fromkeys(rule.backend for rule in thresholds.rules))
        raise BadInput(f"no threshold is about the backend {unjudged[0]!r}; expected one of {choices}")
    rules = _rules_about(set(ops), rules) if ops else rules
    rows, judged = (
        {row.key: row for row in results.rows},
        {(name, rule.backend) for rule in rules for name in rule.rows},
    )
    broken = [row for row in results.rows if row.status != "ok" and row.key not in judged]
    return [_judge(rule, rows) for rule in rules] + [
        Verdict(" on ".join(row.key), None, None, _breakage(row)) for row in broken
    ]


def _rules_about(ops: set[str], rules: list[Rule]) -> list[Rule]:
    """A mean that takes in other ops' rows is left out, as `bench run OP` does not measure those."""
    kept = [rule for rule in rules if _ops([rule]) <= ops]
    if unjudged := sorted(ops - _ops(kept)):
        choices = sorted({" with ".join(sorted(_ops([rule]))) for rule in rules})
        raise BadInput(f"no threshold is about {unjudged[0]!r} alone; expected one of {', '.join(choices)}")
    return kept


def _judge(rule: Rule, rows: dict[tuple[str, str], Row]) -> Verdict:
    subject = f"{' & '.join(rule.rows)} on {rule.backend}" + ("" if rule.measure == "time" else f", {rule.measure}")
    speed_ups = []
    for name in rule.rows:
        if (row := rows.get((name, rule.backend))) is None:
            others = " and ".join(repr(backend) for other, backend in rows if other == name)
            problem = f"{name} ran on {others}, not on {rule.backend!r}" if others else f"{name} is missing"
        elif row.status != "ok" or row.time is None:
            problem = _breakage(row)
        elif absent := [peer for peer in rule.peers if peer not in row.peers]:
            problem = f"{name} has no time for the peer {absent[0]!r}: {row.peer_problems.get(absent[0], 'not run')}"
        elif rule.measure == "ceiling":
            if row.share_of_ceiling is not None and row.share_of_ceiling > 0:
                speed_ups.append(row.share_of_ceiling)
                continue
            problem = f"{name} has no share of a ceiling"
        elif not all(costs := [_cost(rule, cost) for cost in (row.time, *(row.peers[peer] for peer in rule.peers))]):
            problem = f"{name} has no peak memory"
        else:
            speed_ups.append(min(costs[1:]) / costs[0])
            continue
        return Verdict(subject, None, rule.at_least, problem)
    speed_up = statistics.geometric_mean(speed_ups) if len(speed_ups) > 1 else speed_ups[0]
    fault = "too much memory" if rule.measure == "memory" else "too slow"
    return Verdict(subject, speed_up, rule.at_least, None if speed_up >= rule.at_least else fault)


def _cost(rule: Rule, timing: Timing) -> float:
    return timing.median_us if rule.measure == "time" else timing.peak_mib or 0.0


def _shipped(gpu: str) -> Thresholds:
    shipped = [files.read(path, Thresholds) for path in sorted(SHIPPED.glob("*.json"))]
    for thresholds in shipped:
        if gpu in thresholds.gpus:
            return thresholds
    gpus = [name for thresholds in shipped for name in thresholds.gpus]
    raise BadInput(
        f"no thresholds ship for {gpu!r}, only for {gpus}; pass a file of your own, made from one in {SHIPPED}"
    )


def _breakage(row: Row) -> str:
    return f"{row.name} {'was wrong' if row.status == 'wrong' else 'failed'}: {row.problem}"


def _ops(rules: list[Rule]) -> set[str]:
    return {name.partition("/")[0] for rule in rules for name in rule.rows}
