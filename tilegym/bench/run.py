"""Running the contests, and describing the machine that they ran on."""

import datetime
import functools
import gc
import subprocess
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import torch
from tqdm import tqdm

from tilegym._versions import installed_versions
from tilegym.backend import assert_backend_available, use_backend
from tilegym.bench import files, kernels, models, training
from tilegym.bench.contest import Contest, describe
from tilegym.bench.files import BadInput
from tilegym.bench.results import Ceilings, Results, Row, Timing
from tilegym.bench.timer import capture, time_in_turns
from tilegym.cases import CASES
from tilegym.cases.case import normal


def run(wanted: Collection[str], backend: str, commit: str | None = None) -> Iterator[Results]:
    """Measure the wanted ops or rows, or all. Yields the results so far after each row."""
    contests = _contests(wanted, backend)
    if not torch.cuda.is_available():
        raise BadInput("benchmarks need an NVIDIA GPU, and PyTorch finds none; see `tilegym info`")
    try:
        assert_backend_available(backend)
    except ValueError as error:
        raise BadInput(str(error)) from error
    created = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    machine = (created, torch.cuda.get_device_name(), commit or _checkout_commit(), installed_versions())
    ceilings, rows = _measure_ceilings(), []
    for name in (progress := tqdm(contests, unit="row")):
        progress.set_description(name)
        torch.manual_seed(0)
        try:
            with torch.no_grad(), use_backend("auto"):
                rows.append(contests[name]().run(ceilings))
        except Exception as problem:
            rows.append(Row(name, "auto" if name.startswith("model/") else backend, "failed", describe(problem)))
        yield Results(files.VERSION, *machine, ceilings, list(rows))
        gc.collect()
        torch.cuda.empty_cache()


def _contests(wanted: Collection[str], backend: str) -> dict[str, Callable[[], Contest]]:
    contests: dict[str, Callable[[], Contest]] = {
        **{case.name: functools.partial(kernels.device_contest, case, backend) for case in CASES},
        kernels.HOST_ROW: functools.partial(kernels.host_contest, backend),
        models.PREFILL_ROW: models.prefill_contest,
        **{row: functools.partial(training.training_contest, row) for row in training.ROWS},
    }
    ops = {name: name.partition("/")[0] for name in contests}
    if unknown := [name for name in wanted if name not in ops and name not in ops.values()]:
        raise BadInput(
            f"nothing is called {unknown[0]!r}; expected a row or one of {', '.join(dict.fromkeys(ops.values()))}"
        )
    return {name: contest for name, contest in contests.items() if not wanted or name in wanted or ops[name] in wanted}


def _measure_ceilings() -> Ceilings:
    """A copy of 512 MiB, counting bytes read and bytes written, and a cuBLAS product of 8192 cubed.

    A kernel does the copy: in a graph, `copy_` goes to the copy engine, which is a fifth slower.
    """
    with torch.device("cuda"):
        source, target = normal(2, 4, 8192, 8192)
    calls = {
        "copy": lambda: torch.mul(source, 1, out=target),
        "gemm": lambda: torch.matmul(source[0], source[1].T, out=target[0]),
    }
    times: dict[str, Timing] = {}
    for name, call in calls.items():
        call()
        times |= time_in_turns({name: capture([call])}, rounds=100)
    copy, gemm = 2 * source.nbytes / times["copy"].median_us, 2 * 8192**3 / times["gemm"].median_us
    return Ceilings(round(copy / 1e6, 3), round(gemm / 1e6, 1))


def _checkout_commit() -> str | None:
    root = Path(__file__).parents[2]
    if not (root / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12"]
    try:
        return subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
