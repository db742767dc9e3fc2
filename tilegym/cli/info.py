"""`tilegym info`."""

import argparse
import dataclasses
import platform
import shutil

import torch

from tilegym._files import BadInput
from tilegym._table import format_table
from tilegym._versions import installed_versions, plug_ins
from tilegym.backend import get_current_backend, selector
from tilegym.cli.models import config_of
from tilegym.cli.support import LEGEND, support_page, support_rows
from tilegym.configs import DECODING_ROWS, MEASURED_ARCH, Gpu, describe_gpu, tables
from tilegym.transformers.patching import check_transformers_version

# A package, what it is for, and the extra that brings it.
_OPTIONAL = (
    ("nvidia-cuda-tileiras", "compiles the cutile backend's kernels", "compiler"),
    ("cuda-core", "compiles and launches the cuda backend's kernels", "cuda"),
    ("transformers", "has the models that tilegym.patch works on", "transformers"),
    ("liger-kernel", "is a peer in benchmarks", "bench"),
)
_NOT_MADE_FOR = {"Darwin": ("nvidia-cuda-tileiras", "cuda-core", "liger-kernel"), "Windows": ("liger-kernel",)}


def add_info(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="say what patch would swap in this checkpoint")
    parser.add_argument("--markdown", action="store_true", help="print only the ops by backend, as a page for the docs")
    parser.set_defaults(command=show)


def show(arguments: argparse.Namespace) -> int:
    if arguments.model is not None:
        if arguments.markdown:
            raise BadInput("--markdown: expected no MODEL with it")
        return _show_model(arguments.model)
    if arguments.markdown:
        print(support_page())
        return 0
    versions = installed_versions()
    print(", ".join(f"{package} {version}" for package, version in versions.items()))
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        print(f"GPU {index}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB")
        _show_tuning(describe_gpu(index))
    if not torch.cuda.device_count():
        print("GPU: none")
    print(f"Backend in use: {get_current_backend()}\n")

    backends = selector.all_backends()
    try:
        states = [(name, selector.unavailable_reason(name)) for name in backends]
    except ValueError as error:  # a misspelt environment variable
        raise BadInput(str(error)) from error
    print(
        format_table(("backend", "state"), [(name, f"unavailable: {why}" if why else "ready") for name, why in states])
    )
    print(f"\n{format_table(('op', *backends), support_rows(backends))}\n")
    print(f"{format_table(('mark', 'meaning'), LEGEND.items())}\n")

    present = {*versions, *(["nvidia-cuda-tileiras"] if shutil.which("tileiras") else [])}
    for package, purpose, extra in _OPTIONAL:
        if package not in present and package not in _NOT_MADE_FOR.get(platform.system(), ()):
            print(f"Missing: {package}, which {purpose}. In tilegym's folder, run: pip install '.[{extra}]'")
    for name in plug_ins().keys() & {selector.AUTO, *selector.BUILT_IN}:
        print(f"Problem: the plug-in {plug_ins()[name].value} is left out, as the name {name!r} is tilegym's own")
    try:
        selector.check_known(get_current_backend())
        if "transformers" in versions:
            check_transformers_version()
    except (ImportError, ValueError) as error:
        print(f"Problem: {error}")
    return 0


def _show_tuning(gpu: Gpu) -> None:
    count = len(tables.entries_for(gpu.name, gpu.arch))
    print(f"  {count} tuned entries; `tilegym tune` adds to {tables.user_table(gpu.name)}")
    if (source := tables.shipped_for(gpu.name, gpu.arch)) not in (None, gpu.name):
        print(f"  No table ships for it, so it takes that of the {source}, which has the same architecture.")
    if gpu.arch != MEASURED_ARCH:
        calls = f"plain attention, and products that train or have more than {DECODING_ROWS} rows"
        print(f'  Where no entry says otherwise, "auto" leaves to PyTorch: {calls}.')
        print("  `tilegym tune`, or `tilegym tune --model NAME`, times those on every backend and keeps the fastest.")


def _show_model(name: str) -> int:
    with config_of(name) as config:
        from tilegym.transformers.support import support_of

        support = support_of(config)
    parts = tuple(part for part in support.report.parts if part.name != "fast_generate")
    print(dataclasses.replace(support.report, parts=parts))
    why = support.off_the_engine
    print("\ngenerate runs on the engine" if why is None else f"\ngenerate takes the ordinary loop: {why}")
    return 0
