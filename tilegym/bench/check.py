"""Checking results against thresholds. Each is a ratio of times from one run, so clocks and hosts matter little."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from tilegym import _files as files
from tilegym._files import BadInput, Record
from tilegym._table import shortened
from tilegym.bench.results import Results, Row, Timing
from tilegym.bench.rules import Rule, Thresholds, shipped_thresholds
from tilegym.bench.runs import gpu_of, rows_of
from tilegym.bench.spelling import check_names, op_of

Measured = dict[str, dict[str, list[Row]]]  # by name, and then by backend

_BACKENDS_NAMED = 6


@dataclass(frozen=True)
class Verdict:
    subject: str
    speed_up: float | None
    at_least: float | None
    problem: str | None


def check(paths: Sequence[Path], ops: Collection[str] = (), backends: Collection[str] = ()) -> list[Verdict]:
    """A verdict per rule, and one for any other row that failed or was wrong. The last two keep only their rules.

    The files are results, and perhaps one has thresholds. A row that several have is judged at its worst.
    """
    documents: dict[Path, Record] = {path: files.read(path, Results, Thresholds) for path in paths}
    runs = {path: each for path, each in documents.items() if isinstance(each, Results)}
    given = {path: each for path, each in documents.items() if isinstance(each, Thresholds)}
    if len(given) > 1 or not runs:
        listed = " and ".join(map(str, given))
        raise BadInput(f"{listed}: expected results, with at most one file of thresholds")
    gpu, results_path, shipped = gpu_of(runs), next(iter(runs)), shipped_thresholds()
    thresholds_path = next(iter(given), None) or _path_for(gpu, results_path, shipped)
    thresholds = (shipped | given)[thresholds_path]
    if gpu not in thresholds.gpus:
        raise BadInput(f"{thresholds_path}: these are for {thresholds.gpus}, and {results_path} is from {gpu!r}")
    check_names(runs, thresholds, thresholds_path, list(shipped.values()))
    rules = [rule for rule in thresholds.rules if not backends or rule.backend in backends]
    if unjudged := sorted(set(backends) - {rule.backend for rule in rules}):
        choices = ", ".join(dict.fromkeys(rule.backend for rule in thresholds.rules))
        raise BadInput(f"no threshold is about the backend {unjudged[0]!r}; expected one of {choices}")
    rules = _rules_about(set(ops), rules) if ops else rules
    rows: Measured = defaultdict(dict)
    judged, broken = {(name, rule.backend) for rule in rules for name in rule.rows}, []
    for (name, backend), repeats in rows_of(runs).items():
        rows[name][backend] = repeats
        broken += [row for row in repeats if row.status != "ok" and row.key not in judged]
    return [_judge(rule, rows) for rule in rules] + [
        Verdict(" on ".join(row.key), None, None, breakage(row)) for row in broken
    ]


def ratio_of(rule: Rule, row: Row) -> float | str:
    """What the rule measures in one row, or why that row proves nothing."""
    if row.status != "ok" or row.time is None:
        return breakage(row)
    if absent := [peer for peer in rule.peers if peer not in row.peers]:
        cause = shortened(row.peer_problems.get(absent[0], "not run"))
        return f"{row.name} has no time for the peer {absent[0]!r}: {cause}"
    if rule.measure == "ceiling":
        share = row.share_of_ceiling or 0
        return share if share > 0 else f"{row.name} has no share of a ceiling"
    costs = [_cost(rule, cost) for cost in (row.time, *(row.peers[peer] for peer in rule.peers))]
    return min(costs[1:]) / costs[0] if all(costs) else f"{row.name} has no peak memory"


def _rules_about(ops: set[str], rules: list[Rule]) -> list[Rule]:
    """A mean that takes in other ops' rows is left out, as `bench run OP` does not measure those."""
    kept = [rule for rule in rules if _ops([rule]) <= ops]
    if unjudged := sorted(ops - _ops(kept)):
        choices = sorted({" with ".join(sorted(_ops([rule]))) for rule in rules})
        raise BadInput(f"no threshold is about {unjudged[0]!r} alone; expected one of {', '.join(choices)}")
    return kept


def _judge(rule: Rule, rows: Measured) -> Verdict:
    subject = f"{' & '.join(rule.rows)} on {rule.backend}" + ("" if rule.measure == "time" else f", {rule.measure}")
    rule, speed_ups = replace(rule, peers=list(dict.fromkeys(rule.peers))), []
    for name in rule.rows:
        if rule.backend not in rows[name]:
            others = " and ".join(repr(shortened(other)) for other in itertools.islice(rows[name], _BACKENDS_NAMED))
            problem = f"{name} ran on {others}, not on {rule.backend!r}" if others else f"{name} is missing"
            return Verdict(subject, None, rule.at_least, problem)
        ratios = [ratio_of(rule, row) for row in rows[name][rule.backend]]
        if problems := [ratio for ratio in ratios if isinstance(ratio, str)]:
            return Verdict(subject, None, rule.at_least, problems[0])
        speed_ups.append(min(map(float, ratios)))
    speed_up = statistics.geometric_mean(speed_ups) if len(speed_ups) > 1 else speed_ups[0]
    fault = "too much memory" if rule.measure == "memory" else "too slow"
    return Verdict(subject, speed_up, rule.at_least, None if speed_up >= rule.at_least else fault)


def _cost(rule: Rule, timing: Timing) -> float:
    return timing.median_us if rule.measure == "time" else timing.peak_mib or 0.0


def _path_for(gpu: str, results_path: Path, shipped: dict[Path, Thresholds]) -> Path:
    for path, thresholds in shipped.items():
        if gpu in thresholds.gpus:
            return path
    gpus = [name for thresholds in shipped.values() for name in thresholds.gpus]
    advice = "pass a file of your own, which `tilegym bench thresholds` makes"
    raise BadInput(f"{results_path}: no thresholds ship for {gpu!r}, only for {gpus}; {advice}")


def breakage(row: Row) -> str:
    return f"{row.name} {'was wrong' if row.status == 'wrong' else 'failed'}: {shortened(str(row.problem))}"


def _ops(rules: list[Rule]) -> set[str]:
    return {op_of(name) for rule in rules for name in rule.rows}
