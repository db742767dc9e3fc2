"""Rejecting misspelt op, row, backend and peer names in result and threshold files."""

import difflib
from collections.abc import Collection, Sequence
from pathlib import Path

from tilegym._files import BadInput
from tilegym.backend.selector import AUTO, BUILT_IN
from tilegym.bench.rules import Thresholds
from tilegym.bench.runs import Runs
from tilegym.cases import CASES, untuned

_LONGEST_GUESSED = 100  # difflib takes quadratic time in a name's length


def op_of(row: str) -> str:
    return row.partition("/")[0]


def check_ops(runs: Runs, shipped: Sequence[Thresholds]) -> None:
    ops = set(map(op_of, _our_rows(shipped)))
    for path, results in runs.items():
        for row in results.rows:
            _check_known(path, "op", op_of(row.name), ops)


def check_names(runs: Runs, thresholds: Thresholds, thresholds_path: Path, shipped: Sequence[Thresholds]) -> None:
    """A row, backend or peer is known if the results have it or tilegym does. An op, only if tilegym does."""
    check_ops(runs, shipped)
    measured = [row for results in runs.values() for row in results.rows]
    rows = _our_rows(shipped) | {row.name for row in measured}
    ops, backends = set(map(op_of, rows)), {*BUILT_IN, AUTO, *(row.backend for row in measured)}
    peers = {peer for each in shipped for rule in each.rules for peer in rule.peers}
    peers |= {peer for row in measured for peer in (*row.peers, *row.peer_problems)}
    for rule in thresholds.rules:
        _check_known(thresholds_path, "backend", rule.backend, backends)
        for name in rule.rows:
            _check_known(thresholds_path, "op", op_of(name), ops)
            _check_known(thresholds_path, "row", name, rows)
        for peer in rule.peers:
            _check_known(thresholds_path, "peer", peer, peers)


def _our_rows(shipped: Sequence[Thresholds]) -> set[str]:
    guarded = {name for each in shipped for rule in each.rules for name in rule.rows}
    return {case.name for case in (*CASES, *untuned.UNTUNED)} | guarded


def _check_known(path: Path, kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        closest = difflib.get_close_matches(name, known, n=1) if len(name) <= _LONGEST_GUESSED else []
        guess = "".join(f"; did you mean {close!r}?" for close in closest)
        raise BadInput(f"{path}: unknown {kind} {name!r}{guess}")
