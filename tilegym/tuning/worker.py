"""Running tuning trials in a subprocess. A candidate kernel can hang or fault, and only a kill recovers from that."""

import contextlib
import multiprocessing
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from tilegym.bench.contest import describe

_START_S = 120


class Failed(Exception):
    """The call raised, hung or took its process down."""


class Worker:
    """`build()` makes the object, again after each kill. Its `is_sound()` is asked after a call has raised."""

    def __init__(self, build: Callable[[], Any]) -> None:
        self._build = build
        self._process: Any = None
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["tilegym.tuning.trials"])  # so that a restart takes no imports

    def call(self, seconds: float, method: str, *arguments: Any) -> Any:
        if self._process is None:
            self._pipe, other_end = self._context.Pipe()
            self._process = self._context.Process(target=_serve, args=(self._build, other_end), daemon=True)
            self._process.start()
            other_end.close()
            self._answer(_START_S)
        with contextlib.suppress(ConnectionError):  # it died while idle, which the wait for its answer reports
            self._pipe.send((method, arguments))
        return self._answer(seconds)

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None

    def _answer(self, seconds: float) -> Any:
        try:
            answered = self._pipe.poll(seconds)
            result, problem, is_sound = (
                self._pipe.recv() if answered else (None, f"no answer in {seconds:.0f} s", False)
            )
        except (EOFError, ConnectionError):
            result, problem, is_sound = None, "its process died", False
        if not is_sound:
            self.close()
        if problem is not None:
            raise Failed(problem)
        return result


def _serve(build: Callable[[], Any], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which kills this
    target = build()
    pipe.send((None, None, True))
    while True:
        try:
            method, arguments = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((getattr(target, method)(*arguments), None, True))
        except Exception as error:
            pipe.send((None, describe(error), target.is_sound()))
