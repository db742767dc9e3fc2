"""Several result files of one GPU, taken together: the parts of a run, or runs that repeat it."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from tilegym._files import BadInput
from tilegym.bench.results import Results, Row

Runs = Mapping[Path, Results]


def gpu_of(runs: Runs) -> str:
    (first_path, first), *others = runs.items()
    for path, results in others:
        if results.gpu != first.gpu:
            raise BadInput(f"{path} is from {results.gpu!r}, and {first_path} from {first.gpu!r}; expected one GPU")
    return first.gpu


def rows_of(runs: Runs) -> dict[tuple[str, str], list[Row]]:
    """Each measurement of a row, by its name and its backend."""
    rows = defaultdict(list)
    for results in runs.values():
        for row in results.rows:
            rows[row.key].append(row)
    return dict(rows)
