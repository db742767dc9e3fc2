"""What `tilegym tune` measured, per GPU: the tables in the wheel, and over them those in the user's cache.

Users keep these files: a change of meaning needs a new version, and a migration.
"""

import functools
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from filelock import FileLock

from tilegym import _files as files
from tilegym._cache import cache_folder
from tilegym._files import BadInput, Record
from tilegym._versions import backend_stamp
from tilegym.logger import warn_once

SHIPPED = Path(__file__).parent / "shipped"
SHIPPED_BY_ARCH = {90: "NVIDIA H100 80GB HBM3"}  # whose table serves the cards that have none in the wheel

on_change: list[Callable[[], None]] = []  # each forgets what it derived from the tables


class Entry(Record, frozen=True, omit_defaults=True):
    """A kernel's config, or the backends of a bucket of calls from fastest to slowest."""

    key: str
    stamps: dict[str, str]  # of each backend that was measured: its kernels' source, and its compiler's version
    times_us: dict[str, float]
    config: list[dict[str, int | bool | None]] | None = None
    backends: tuple[str, ...] = ()


class Table(Record, frozen=True, tag="tilegym-tuning", tag_field="format"):
    version: int
    gpu: str
    entries: list[Entry]


def stored_config(gpu: str, arch: int, key: str) -> list[dict[str, int | bool | None]] | None:
    entry = entries_for(gpu, arch).get(key)
    return None if entry is None else entry.config


@functools.cache
def entries_for(gpu: str, arch: int | None = None) -> dict[str, Entry]:
    """The shipped entries hold for any compiler. The user's hold for the source and compiler that they came from."""
    if not gpu:
        return {}
    own = (x for x in _read(user_table(gpu), gpu) if all(backend_stamp(name) == at for name, at in x.stamps.items()))
    source = shipped_for(gpu, arch)
    shipped = [] if source is None else _read(SHIPPED / file_name(source), source)
    return {entry.key: entry for entry in (*shipped, *own)}


def shipped_for(gpu: str, arch: int | None) -> str | None:
    """The card whose shipped table this one uses: itself, or else one of the same architecture."""
    if (SHIPPED / file_name(gpu)).exists():
        return gpu
    return None if arch is None else SHIPPED_BY_ARCH.get(arch)


def user_table(gpu: str) -> Path:
    return cache_folder() / "tuning" / file_name(gpu)


def file_name(gpu: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", gpu.lower()) + ".json"


def save(path: Path, gpu: str, entries: Iterable[Entry]) -> None:
    """Add to a table. Those of other versions stay, as other environments may share the folder."""
    if path.is_dir():
        raise BadInput(f"{path}: expected a file, got a folder")
    try:
        lock = Path(f"{path.resolve()}.lock")  # the same for every link to the table
        lock.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):
            earlier = read(path, gpu).entries if path.exists() else []
            merged: dict[object, Entry] = {}
            for entry in (*earlier, *entries):  # of a key's entries the last one holds, so a new one moves to the end
                merged.pop(name := (entry.key, *sorted(entry.stamps.items())), None)
                merged[name] = entry
            files.write(path, Table(files.VERSION, gpu, sorted(merged.values(), key=lambda entry: entry.key)))
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}; TILEGYM_CACHE_DIR chooses another folder") from error
    reload()


def read(path: Path, gpu: str) -> Table:
    table = files.read(path, Table)
    if table.gpu != gpu:
        raise BadInput(f"{path}: this table is for {table.gpu!r}, and the GPU is {gpu!r}")
    return table


def reload() -> None:
    entries_for.cache_clear()
    for forget in on_change:
        forget()


def _read(path: Path, gpu: str) -> list[Entry]:
    try:
        return read(path, gpu).entries
    except BadInput as error:
        if not isinstance(error.__cause__, FileNotFoundError):
            warn_once(f"{error}; going on without this tuning table")
        return []
