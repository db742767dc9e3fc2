"""The `tilegym` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from tilegym import __version__
from tilegym._files import BadInput
from tilegym.cli import bench, info, run, tuning

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `tilegym` command.

    Args:
        argv: its arguments; by default the process's own.

    Returns:
        The exit status: 0 for success, 1 if a result falls short, 2 for bad input, 141 if the output's reader left.

    Raises:
        SystemExit: for `--help`, `--version`, or arguments that cannot be parsed.

    Example:
        >>> from tilegym.cli import main
        >>> main(["bench", "check", "no-such-results.json"])
        2
    """
    parser = argparse.ArgumentParser("tilegym", description="Hand-written GPU tile kernels for LLMs.")
    parser.add_argument("--version", action="version", version=f"tilegym {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    info.add_info(commands.add_parser("info", help="show the GPU, the backends and what is missing"))
    run.add_run(commands.add_parser("run", help="run a program, and patch each supported model that it loads"))
    bench.add_commands(commands.add_parser("bench", help="run benchmarks, and check or show their results"))
    tuning.add_tune(commands.add_parser("tune", help="find the fastest backends and configs on this GPU"))
    tuning.add_precompile(commands.add_parser("precompile", help="fill the compile caches for a model's generate"))
    arguments = parser.parse_args(argv)
    # A redirect on Windows has a code page, which lacks the reports' signs.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        status = arguments.command(arguments)
        print(end="", flush=True)
        return status
    except BrokenPipeError:  # as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail too
        return 141
    except BadInput as error:
        print(f"tilegym: {error}", file=sys.stderr)
        return 2
