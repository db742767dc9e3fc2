"""The share of a test's cases that Triton's slow interpreter gets in a short run."""

import zlib
from pathlib import Path

SHARES = 8


def seed_of_source(package=Path(__file__).parents[1] / "tilegym"):
    """It moves with every change to the package, and is the same in every checkout of one commit."""
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))) % 1000


def left_out(cases, seed):
    """All but every eighth. A test with fewer cases keeps one, and any eight seeds in a row reach them all."""
    kept = seed % min(SHARES, len(cases))
    return [case for index, case in enumerate(cases) if index % SHARES != kept]
