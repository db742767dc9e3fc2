"""Thresholds from a team's own runs: each ratio at its lowest, less its noise."""

import decimal
import json
from collections.abc import Iterator

import msgspec

from tilegym import _files as files
from tilegym._files import BadInput
from tilegym.bench.check import breakage, ratio_of
from tilegym.bench.results import Row
from tilegym.bench.rules import Rule, Thresholds, shipped_thresholds
from tilegym.bench.runs import Runs, gpu_of, rows_of
from tilegym.bench.spelling import check_ops, op_of

MOST_NOISE = 0.5  # beyond which a threshold would guard nothing

_ROUNDED_DOWN = decimal.Context(prec=3, rounding=decimal.ROUND_DOWN)


def calibrate(runs: Runs, least_noise: float) -> tuple[Thresholds, list[str]]:
    """Thresholds that these runs hold, and what they cannot guard."""
    gpu, rules, gaps = gpu_of(runs), [], []
    check_ops(runs, list(shipped_thresholds().values()))
    for (name, backend), rows in rows_of(runs).items():
        if broken := [row for row in rows if row.status != "ok"]:
            gaps.append(f"on {backend}, {breakage(broken[0])}")
            continue
        peers = [peer for peer in rows[0].peers if all(peer in row.peers for row in rows)]
        named = dict.fromkeys(peer for row in rows for peer in (*row.peers, *row.peer_problems))
        own = [_lowered(rule, rows, least_noise) for rule in _rules_for(rows, peers)]
        if lacking := sorted(named.keys() - peers):
            gaps.append(f"on {backend}, {name} lacks a time for {' and '.join(map(repr, lacking))}")
        elif not own:
            gaps.append(f"on {backend}, {name} has neither a peer nor a share of a ceiling")
        rules += own
    if not rules:
        raise BadInput(f"no row can have a threshold: {gaps[0]}")
    return Thresholds(files.VERSION, [gpu], rules), gaps


def as_text(thresholds: Thresholds) -> str:
    """JSON with a rule on each line, for people to edit and to compare."""
    document = msgspec.to_builtins(thresholds)
    rules = ",\n".join(f"  {json.dumps(rule)}" for rule in document.pop("rules"))
    head = "".join(f" {json.dumps(key)}: {json.dumps(value)},\n" for key, value in document.items())
    return f'{{\n{head} "rules": [\n{rules}\n ]\n}}'


def _rules_for(rows: list[Row], peers: list[str]) -> Iterator[Rule]:
    name, backend = rows[0].key
    if peers:
        yield Rule([name], backend, 1, peers)
    weighed = [peer for peer in peers if all(row.peers[peer].peak_mib for row in rows)]
    if weighed and all(row.time and row.time.peak_mib for row in rows):
        yield Rule([name], backend, 1, weighed, "memory")
    # Generation's peers wait for the host, and so say little of our own speed.
    if (not peers or op_of(name) == "generate") and all((row.share_of_ceiling or 0) > 0 for row in rows):
        yield Rule([name], backend, 1, measure="ceiling")


def _lowered(rule: Rule, rows: list[Row], least_noise: float) -> Rule:
    """The noise is the largest of the least one, the gap between the runs, and the spread within a run."""
    ratios = [float(ratio_of(rule, row)) for row in rows]
    noise = max(least_noise, 1 - min(ratios) / max(ratios), *(_spread(rule, row) for row in rows))
    at_least = _ROUNDED_DOWN.create_decimal(f"{min(ratios) * (1 - min(noise, MOST_NOISE)):.12g}")
    return msgspec.structs.replace(rule, at_least=min(float(at_least), *ratios))


def _spread(rule: Rule, row: Row) -> float:
    """Of the times that the rule's ratio is made of."""
    fastest = sorted((row.peers[peer] for peer in rule.peers), key=lambda timing: timing.median_us)[:1]
    return 0 if rule.measure == "memory" else sum(timing.spread or 0 for timing in (row.time, *fastest) if timing)
