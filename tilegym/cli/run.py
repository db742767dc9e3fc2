"""`tilegym run`: become a command, in an environment in which Python patches the models that it loads."""

import argparse
import inspect
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from tilegym._files import BadInput
from tilegym.transformers import patch
from tilegym.transformers.loading import SWITCHES_VARIABLE

_STARTUP = str(Path(__file__).absolute().with_name("startup"))
_SWITCHES = {
    **{name: p.default for name, p in inspect.signature(patch).parameters.items() if isinstance(p.default, bool)},
    "fused_loss": False,  # it returns no logits, which an unchanged program may read
}


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.usage = "tilegym run [OPTIONS] -- COMMAND..."
    for name, default in _SWITCHES.items():
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            action=argparse.BooleanOptionalAction,
            default=default,
            help=f"patch's {name} (default: {'on' if default else 'off'})",
        )
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND...", help="a program and its arguments")
    parser.set_defaults(command=run)


def run(arguments: argparse.Namespace) -> int:
    """Returns only if the command cannot start, with a shell's status for that. Windows has to wait for it."""
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words or not words[0]:
        raise BadInput("run: expected a command, as in `tilegym run -- python train.py`")
    if os.pathsep in _STARTUP:
        raise BadInput(f"run: PYTHONPATH cannot hold {_STARTUP}, as it has a {os.pathsep!r}")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, (_STARTUP, os.environ.get("PYTHONPATH")))),
        SWITCHES_VARIABLE: json.dumps({name: getattr(arguments, name) for name in _SWITCHES}),
    }
    try:
        if sys.platform == "win32":
            signal.signal(signal.SIGINT, lambda *_: None)  # the console sends it to the command too
            return subprocess.call(words, env=environment)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execvpe(words[0], words, environment)
    except OSError as error:
        hint = ""
        if " " in words[0] and not os.path.exists(words[0]):
            hint = "; give the command without quotes around it"
        elif words[0].endswith(".py"):
            hint = f"; for a script, use `tilegym run -- python {words[0]}`"
        print(f"tilegym: cannot run {words[0]!r}: {error.strerror}{hint}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
