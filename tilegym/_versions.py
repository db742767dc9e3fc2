"""The versions of the packages that decide what runs, and how fast."""

import contextlib
import functools
import hashlib
import importlib.metadata
import platform
from pathlib import Path

import torch

VERSION = "0.1.0"

_PACKAGES = ("cuda-tile", "nvidia-cuda-tileiras", "triton", "transformers", "liger-kernel")


def installed_versions() -> dict[str, str]:
    versions = {"tilegym": VERSION, "python": platform.python_version(), "torch": str(torch.__version__)}
    if torch.version.cuda is not None:
        versions |= {"cuda": torch.version.cuda, "cudnn": str(torch.backends.cudnn.version())}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


@functools.cache
def source_digest() -> str:
    """Differs between any two editions of this package, released or not."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return hashlib.sha256(sources).hexdigest()[:16]
