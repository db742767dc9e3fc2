"""`tilegym bench run`, `check`, `thresholds` and `report`."""

import argparse
import importlib.util
import os
import sys
from pathlib import Path

from tilegym import _files as files
from tilegym._cache import write_atomically
from tilegym._files import BadInput
from tilegym._table import format_table
from tilegym.bench.calibration import MOST_NOISE, as_text, calibrate
from tilegym.bench.check import check
from tilegym.bench.report import markdown
from tilegym.bench.report.summary import summarise
from tilegym.bench.results import Results


def add_commands(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    runner = commands.add_parser("run", help="verify and time the ops and their peers")
    runner.add_argument(
        "ops", nargs="*", metavar="OP", help="an op, `model`, `generate` or one row's name (default: all)"
    )
    runner.add_argument("--json", type=Path, metavar="FILE", help="write the results here, after every row")
    runner.add_argument("--backend", action="append", default=[], help="may be repeated (default: all that can run)")
    runner.add_argument("--commit", help="record this as the commit (default: that of tilegym's checkout, if any)")
    runner.add_argument("--resume", action="store_true", help="keep the rows that FILE has, and measure the others")
    runner.set_defaults(command=_run)

    checker = commands.add_parser(
        "check", help="hold results against thresholds: exit 0 holds, 1 falls short, 2 bad input"
    )
    checker.add_argument(
        "files", type=Path, nargs="+", metavar="FILE", help="results, and thresholds (default: those for their GPU)"
    )
    checker.add_argument("--op", action="append", default=[], help="apply only this op's thresholds; may be repeated")
    checker.add_argument("--backend", action="append", default=[], help="the same, for a backend's")
    checker.set_defaults(command=_check)

    calibrator = commands.add_parser("thresholds", help="print thresholds that these runs hold, less their noise")
    calibrator.add_argument("results", type=Path, nargs="+", help="of one GPU; repeated runs show the noise best")
    calibrator.add_argument("--noise", type=_percent, default="5", metavar="PERCENT", help="the least (default: 5)")
    calibrator.set_defaults(command=_thresholds)

    reporter = commands.add_parser("report", help="show results, and compare runs: as Markdown, or as one HTML page")
    reporter.add_argument("results", type=Path, nargs="+", help="those with rows in common are compared, in this order")
    reporter.add_argument("--html", type=Path, metavar="FILE", help="write the page here")
    reporter.add_argument("--markdown", type=Path, metavar="FILE", help="with neither option, it is printed")
    reporter.set_defaults(command=_report)


def _run(arguments: argparse.Namespace) -> int:
    from tilegym.bench.run import run  # the peers take seconds to import

    path = arguments.json
    _check_writable(path)
    if arguments.resume and path is None:
        raise BadInput("--resume: expected --json, the file to go on with")
    earlier = files.read(path, Results) if arguments.resume else None
    for results in run(arguments.ops, arguments.backend, arguments.commit, earlier):
        if path is not None:
            files.write(path, results)
    print(results)
    return int(any(row.status != "ok" for row in results.rows))


def _check(arguments: argparse.Namespace) -> int:
    verdicts = check(arguments.files, arguments.op, arguments.backend)
    rows = [
        (_number(v.speed_up), _number(v.at_least), v.subject, f"FAILS: {v.problem}" if v.problem else "holds")
        for v in verdicts
    ]
    print(format_table(("ratio", "at least", "rows", "verdict"), rows))
    failures = sum(verdict.problem is not None for verdict in verdicts)
    print(f"{failures} of {len(verdicts)} fall short" if failures else f"All {len(verdicts)} hold")
    return int(failures > 0)


def _thresholds(arguments: argparse.Namespace) -> int:
    thresholds, gaps = calibrate({path: files.read(path, Results) for path in arguments.results}, arguments.noise)
    print(as_text(thresholds))
    for gap in gaps:
        print(f"tilegym: not guarded: {gap}", file=sys.stderr)
    return int(bool(gaps))


def _report(arguments: argparse.Namespace) -> int:
    taken = [path.resolve() for path in arguments.results]
    for path in filter(None, (arguments.html, arguments.markdown)):
        _check_writable(path)
        if path.resolve() in taken or path.suffix == ".json":
            raise BadInput(f"{path}: the report would replace results, or itself; give it a file of its own")
        taken.append(path.resolve())
    sections = summarise(arguments.results)
    if arguments.html:
        if importlib.util.find_spec("matplotlib") is None:
            raise BadInput("--html draws its charts with matplotlib; `pip install matplotlib` provides it")
        from tilegym.bench.report import page

        write_atomically(arguments.html, page.render(sections).encode())
    if arguments.markdown:
        write_atomically(arguments.markdown, markdown.render(sections).encode())
    elif not arguments.html:
        print(markdown.render(sections), end="")
    return 0


def _check_writable(path: Path | None) -> None:
    if path is not None and (path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK)):
        raise BadInput(f"{path}: expected a file in a folder that exists and can be written to")


def _percent(text: str) -> float:
    try:
        share = float(text.removesuffix("%")) / 100
    except ValueError:
        share = -1
    if not 0 <= share <= MOST_NOISE:
        raise argparse.ArgumentTypeError(f"expected a number from 0 to {100 * MOST_NOISE:.0f}, got {text!r}")
    return share


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"
