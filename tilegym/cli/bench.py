"""`tilegym bench run`, `check`, `thresholds` and `report`."""

import argparse
import contextlib
import importlib.util
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tilegym import _files as files
from tilegym._files import BadInput
from tilegym._table import format_table
from tilegym.bench.calibration import MOST_NOISE, as_text, calibrate
from tilegym.bench.check import check
from tilegym.bench.report import markdown
from tilegym.bench.report.summary import summarise
from tilegym.bench.results import Results


class _Intermixed(argparse.ArgumentParser):
    """Takes files on both sides of an option. A parser with commands cannot, so each command's own does it."""

    _is_parsing = False  # before Python 3.12.8, argparse's intermixed parsing calls the plain one

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self._is_parsing:
            return super().parse_known_args(args, namespace)
        self._is_parsing = True
        try:
            return self.parse_known_intermixed_args(args, namespace)
        finally:
            self._is_parsing = False


def add_commands(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=_Intermixed)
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

    if (path := arguments.json) is not None:
        _check_results_file(path)
    if arguments.resume and path is None:
        raise BadInput("--resume: expected --json, the file to go on with")
    earlier = files.read(path, Results) if arguments.resume else None
    for results in run(arguments.ops, arguments.backend, arguments.commit, earlier):
        if path is not None:
            with _writing(path):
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
        if path.resolve() in taken or path.suffix.lower() == ".json" or _format_of(path):
            raise BadInput(f"{path}: the report would replace results, or itself; give it a file of its own")
        taken.append(path.resolve())
    sections = summarise(arguments.results)
    if arguments.html:
        if importlib.util.find_spec("matplotlib") is None:
            raise BadInput("--html draws its charts with matplotlib; `pip install matplotlib` provides it")
        from tilegym.bench.report import page

        _write_report(arguments.html, page.render(sections))
    if arguments.markdown:
        _write_report(arguments.markdown, markdown.render(sections))
    elif not arguments.html:
        print(markdown.render(sections), end="")
    return 0


def _write_report(path: Path, text: str) -> None:
    """In place, so that it may be a link or a pipe."""
    with _writing(path):
        path.write_bytes(text.encode())


def _check_results_file(path: Path) -> None:
    """Each row's results replace the file, so a pipe or a device will not do."""
    _check_writable(path)
    if path.exists() and not path.is_file():
        raise BadInput(f"{path}: expected an ordinary file, as the results are written anew after every row")
    if (found := _format_of(path)) not in (None, Results.__struct_config__.tag):
        raise BadInput(f"{path}: the results would replace a {found} file; give them one of their own")
    if not os.access(path.resolve().parent, os.W_OK):
        raise BadInput(f"{path}: its folder cannot be written to")


def _format_of(path: Path) -> str | None:
    """Which of tilegym's files it is, whatever its name and its version."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        if path.is_file() and path.stat().st_size <= files.MAX_BYTES:
            found = str(json.loads(path.read_bytes())["format"])
            return found if found.startswith("tilegym-") else None
    return None


def _check_writable(path: Path) -> None:
    with _writing(path):
        place = path if path.exists() else path.resolve().parent
        if path.is_dir() or not path.resolve().parent.is_dir() or not os.access(place, os.W_OK):
            raise BadInput(f"{path}: expected a file in a folder that exists and can be written to")


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from error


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
