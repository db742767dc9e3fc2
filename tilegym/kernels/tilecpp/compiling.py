"""From a `.cu` file to a cubin, through nvcc and the cache that the `cuda` backend keeps."""

import functools
import importlib.util
import shutil
import subprocess
import tempfile
from pathlib import Path

from tilegym._cache import cache_folder
from tilegym.kernels.cuda.compiling import Macros, from_cache

SOURCES = Path(__file__).parent
NO_NVCC = "it needs nvcc 13.5 and a host compiler for C++20; in tilegym's folder, run `pip install '.[compiler,cuda]'`"

_OPTIONS = ("-tilecubin", "--tile-only", "-std=c++20")
_PREFIX = "tilecpp-sm"


@functools.cache
def find_nvcc() -> Path | None:
    """pip's, or else the one on the path. One that is too old for tiles has no tileiras beside it."""
    spec, on_path = importlib.util.find_spec("nvidia"), shutil.which("nvcc")
    found = [Path(folder, "cu13", "bin", "nvcc") for folder in (spec and spec.submodule_search_locations) or ()]
    found += [Path(on_path).resolve()] if on_path else []
    return next((nvcc for nvcc in found if nvcc.exists() and nvcc.with_name("tileiras").exists()), None)


def has_cubins_for(arch: int) -> bool:
    return any((cache_folder() / "cubins").glob(f"{_PREFIX}{arch}-*.bin"))


def build(file: str, macros: Macros, arch: int) -> bytes:
    if (nvcc := find_nvcc()) is None:
        raise RuntimeError(f"tilecpp has no cubin of {file} for this call, and cannot build one: {NO_NVCC}")
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.cu"), Path(folder, "kernel.cubin")
        # Not as -D options, which nvcc splits at commas.
        source.write_text("".join(f"#define {name} {value}\n" for name, value in macros) + f'#include "{file}"\n')
        command = [str(nvcc), *_OPTIONS, f"-arch=sm_{arch}", "-I", str(SOURCES), str(source), "-o", str(cubin)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"nvcc did not build {file} for sm_{arch}:\n{done.stdout}{done.stderr}")
        return cubin.read_bytes()


def cached_cubin(file: str, macros: Macros, arch: int) -> bytes:
    """nvcc's version is no part of the key, so that a host without it finds what was built ahead."""
    headers = [path.read_bytes() for path in sorted(SOURCES.glob("*.cuh"))]
    key = repr(((SOURCES / file).read_bytes(), headers, macros, _OPTIONS))
    return from_cache(f"{_PREFIX}{arch}-{Path(file).stem}", key, lambda: build(file, macros, arch))
