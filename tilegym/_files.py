"""Reading and writing the versioned JSON files. Whatever is wrong with one is a `BadInput` that names it."""

import json
import math
from collections import Counter
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tilegym._cache import write_atomically

MAX_BYTES = 16 * 2**20
VERSION = 1

Document = TypeVar("Document", bound=msgspec.Struct)


class BadInput(ValueError):
    """The command cannot start with what it was given."""


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A misspelt key is an error, not a setting that is dropped."""


def read(path: Path, *kinds: type[Document]) -> Document:
    """A document of whichever kind its `format` names."""
    formats = {str(kind.__struct_config__.tag): kind for kind in kinds}
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError(f"larger than the limit of {MAX_BYTES // 2**20} MiB")
        data = json.loads(content, object_pairs_hook=_without_duplicates, parse_constant=_finite, parse_float=_finite)
        if not isinstance(data, dict) or data.get("format") not in list(formats):
            raise ValueError(f'expected a JSON object with "format": {" or ".join(map(json.dumps, formats))}')
        if data.get("version") != VERSION:
            raise ValueError(f"this tilegym reads format version {VERSION}, and the file has {data.get('version')!r}")
        return msgspec.convert(data, formats[data["format"]])
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from error
    except json.JSONDecodeError as error:
        raise BadInput(f"{path}: not valid JSON: {error}") from error
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise BadInput(f"{path}: {error}") from error


def write(path: Path, document: msgspec.Struct) -> None:
    """A link is followed, as the new file would otherwise replace the link itself."""
    write_atomically(path.resolve(), msgspec.json.format(msgspec.json.encode(document), indent=1) + b"\n")


def check_unique(what: str, names: list[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"the {what} {repeated[0]!r} appears more than once")


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    check_unique("key", [key for key, _ in pairs])
    return dict(pairs)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"expected a finite number, got {text}")
    return number
