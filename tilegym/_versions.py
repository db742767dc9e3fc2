"""Versions of tilegym and its compilers, and digests of its source, for stamping results and tuning tables."""

import contextlib
import functools
import hashlib
import importlib.metadata
import platform
import sys
from pathlib import Path

import torch

VERSION = "0.2.0"

_PACKAGES = ("cuda-tile", "nvidia-cuda-tileiras", "triton", "cuda-core", "transformers", "liger-kernel", "fla-core")
_COMPILERS = {
    "cutile": ("cuda-tile", "nvidia-cuda-tileiras"),
    "triton": ("triton",),
    "cuda": ("cuda",),  # NVRTC comes with torch's CUDA
    "pytorch": ("torch",),
}


def installed_versions() -> dict[str, str]:
    versions = {"tilegym": VERSION, "python": platform.python_version(), "torch": str(torch.__version__)}
    if torch.version.cuda is not None:
        versions |= {"cuda": torch.version.cuda, "cudnn": str(torch.backends.cudnn.version())}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    if triton := sys.modules.get("triton"):  # builds such as ROCm's come under other names
        versions.setdefault("triton", triton.__version__)
    return versions


@functools.cache
def source_digest() -> str:
    """Differs between any two editions of this package, released or not."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return hashlib.sha256(sources).hexdigest()[:16]


@functools.cache
def backend_stamp(backend: str) -> str:
    """Changes with a backend's kernels or its compiler, and so with what a measurement of it says."""
    root, versions = Path(__file__).parent, installed_versions()
    if backend not in _COMPILERS:
        return plug_in_version(backend)
    paths = [
        *root.glob(f"kernels/{backend}/*.*"),
        *root.glob(f"configs/{backend}/*.py"),
        *root.glob("kernels/shared/*.py"),
    ]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()[:12]
    return " ".join([digest, *(f"{name}={versions[name]}" for name in _COMPILERS[backend] if name in versions)])


@functools.cache
def plug_ins() -> dict[str, importlib.metadata.EntryPoint]:
    return {entry.name: entry for entry in importlib.metadata.entry_points(group="tilegym.backends")}


def plug_in_version(backend: str) -> str:
    package = plug_ins()[backend].dist if backend in plug_ins() else None
    return "" if package is None else f"{package.name}={package.version}"
