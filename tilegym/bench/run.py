"""Running the contests, and describing the machine that they ran on."""

import datetime
import functools
import gc
import os
import subprocess
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from tqdm import tqdm

from tilegym import _files as files
from tilegym._files import BadInput
from tilegym._versions import installed_versions
from tilegym.backend import assert_backend_available, is_backend_available, use_backend
from tilegym.backend.selector import AUTO
from tilegym.bench import drafts, first_call, generation, grpo, host, kernels, models, serving, training
from tilegym.bench.contest import Contest, describe
from tilegym.bench.first_call import FirstCall
from tilegym.bench.results import Ceilings, Results, Row, Timing
from tilegym.bench.spelling import op_of
from tilegym.bench.timer import capture, time_in_turns
from tilegym.cases import CASES, untuned
from tilegym.cases.case import normal

RowKey = tuple[str, str]  # its name and its backend


def run(
    wanted: Collection[str], backends: Sequence[str], commit: str | None = None, earlier: Results | None = None
) -> Iterator[Results]:
    """Measure the wanted ops or rows, or all, on those backends or all that can run. Yields the results after each row.

    The rows of an `earlier` run are kept, and those that were whole are not measured again.
    """
    contests = _contests(wanted, backends or [*filter(is_backend_available, kernels.KERNEL_BACKENDS), AUTO])
    if not torch.cuda.is_available():
        raise BadInput("benchmarks need an NVIDIA GPU, and PyTorch finds none; see `tilegym info`")
    try:
        for backend in backends:
            assert_backend_available(backend)
    except ValueError as error:
        raise BadInput(str(error)) from error
    machine = (torch.cuda.get_device_name(), commit or _checkout_commit(), installed_versions())
    if earlier is None:
        created = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        ceilings, rows = _measure_ceilings(), {}
    else:
        check_resumable(earlier, *machine)
        created, ceilings, rows = earlier.created, earlier.ceilings, {row.key: row for row in earlier.rows}
        yield earlier
    whole = {row.key for row in rows.values() if row.status == "ok" and not row.peer_problems}
    for name, backend in (progress := tqdm([key for key in contests if key not in whole], unit="row")):
        progress.set_description(f"{name} on {backend}")
        torch.manual_seed(0)
        of_models = backend if name.startswith("generate/") else AUTO  # a single op is told its backend
        try:
            with torch.no_grad(), use_backend(of_models), mock.patch.dict(os.environ, DISABLE_FALLBACK="1"):
                rows[name, backend] = contests[name, backend]().run(ceilings)
        except Exception as problem:
            rows[name, backend] = Row(name, backend, "failed", describe(problem))
        yield Results(files.VERSION, created, *machine, ceilings, list(rows.values()))
        torch.compiler.reset()  # its CUDA graphs hold on to models
        gc.collect()
        torch.cuda.empty_cache()


def check_resumable(earlier: Results, gpu: str, commit: str | None, versions: dict[str, str]) -> None:
    for name, now in {"gpu": gpu, "commit": commit, "versions": versions}.items():
        if getattr(earlier, name) != now:
            raise BadInput(f"cannot resume: the file's {name} is {getattr(earlier, name)!r}, and this run's is {now!r}")


def _contests(wanted: Collection[str], backends: Sequence[str]) -> dict[RowKey, Callable[[], Contest | FirstCall]]:
    known = [name for backend in ("cutile", AUTO) for name in _rows_of(backend)]
    ops = {name: op_of(name) for name in known}
    if unknown := [name for name in wanted if name not in ops and name not in ops.values()]:
        raise BadInput(
            f"nothing is called {unknown[0]!r}; expected a row or one of {', '.join(dict.fromkeys(ops.values()))}"
        )
    contests = {
        (name, backend): contest
        for backend in backends
        for name, contest in _rows_of(backend).items()
        if not wanted or name in wanted or ops[name] in wanted
    }
    measured = {label for name, _ in contests for label in (name, ops[name])}
    if unserved := [name for name in wanted if name not in measured]:
        raise BadInput(f"{unserved[0]!r} is not measured on {' or '.join(backends)}")
    return contests


def _rows_of(backend: str) -> dict[str, Callable[[], Contest | FirstCall]]:
    cases = (case for case in CASES if kernels.is_measured_on(case, backend))
    rows: dict[str, Any] = {case.name: functools.partial(kernels.device_contest, case, backend) for case in cases}
    if backend not in (AUTO, "cuda", "tilecpp"):
        rows |= {row: functools.partial(host.host_contest, row, backend) for row in host.ROWS}
    if backend == "triton":
        rows[generation.MAIN_ROW] = functools.partial(generation.generation_contest, generation.MAIN_ROW, backend)
    if backend == AUTO:
        rows |= {case.name: functools.partial(kernels.device_contest, case, AUTO) for case in untuned.UNTUNED}
        rows |= {row: functools.partial(models.prefill_contest, row) for row in models.PREFILL_ROWS}
        rows |= {row: functools.partial(training.training_contest, row) for row in training.ROWS}
        rows |= {row: functools.partial(generation.generation_contest, row) for row in generation.ROWS}
        rows |= {row: functools.partial(drafts.draft_contest, row) for row in drafts.ROWS}
        rows |= {serving.FIRST_TOKEN_ROW: serving.first_token_contest, serving.BATCH_ROW: serving.batch_contest}
        rows[grpo.ROW] = grpo.grpo_contest
        rows[first_call.ROW] = FirstCall
    return rows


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
