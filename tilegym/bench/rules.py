"""The format of threshold files. Users keep theirs: a change of meaning needs a new version, and a migration."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from tilegym import _files as files
from tilegym._files import Record, check_unique
from tilegym.bench.results import Positive

SHIPPED = Path(__file__).parent / "thresholds"

Names = Annotated[list[str], Meta(min_length=1)]


class Rule(Record, frozen=True):
    """The least cost among `peers` over ours, as a geometric mean over `rows`, is at least `at_least`.

    A rule on the "ceiling" has no peers: it is about the share of the GPU's measured peak that we reach.
    """

    rows: Names
    backend: str
    at_least: Positive
    peers: list[str] = []  # noqa: RUF012 (msgspec copies it)
    measure: Literal["time", "memory", "ceiling"] = "time"

    def __post_init__(self) -> None:
        check_unique("row", self.rows)
        if bool(self.peers) == (self.measure == "ceiling"):
            raise ValueError(f"a rule on {self.measure} takes {'no peers' if self.peers else 'at least one peer'}")


class Thresholds(Record, frozen=True, tag="tilegym-thresholds", tag_field="format"):
    version: int
    gpus: Names
    rules: Annotated[list[Rule], Meta(min_length=1)]


def shipped_thresholds() -> dict[Path, Thresholds]:
    return {path: files.read(path, Thresholds) for path in sorted(SHIPPED.glob("*.json"))}
