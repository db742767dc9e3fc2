"""`small_calls`, on a copy of the kernels in which every lane arrives at a ring's barriers for itself.

In the real ones a warp meets at `__syncwarp`, and one lane arrives for all. Racecheck does not follow that order to the
other lanes' reads and writes, and would report each of them.
"""

import re
import tempfile
from pathlib import Path

from tests.cuda_backend import small_calls
from tilegym.kernels.cuda import compiling

CHANGES = {
    r"__syncwarp\(\);.*\n *if \(threadIdx.x % 32 == 0\) (ring\..*)": r"\1",
    r"__syncwarp\(\);\n *if \(threadIdx.x % 32 < CLUSTER\) (.*)\.arrive_in_block.*": (
        r"for (u32 rank = 0; rank < CLUSTER; ++rank) rank == cluster_rank() ? \1.arrive() : \1.arrive_in_block(rank);"
    ),
    # Those rings count warps. The quantised products' ring, whose count has SHARERS, is left as it is.
    r"ring\.init\((?!32|SHARERS).*": lambda line: line[0].replace("CONSUMER_WARPS", "32 * CONSUMER_WARPS"),
}


def write_sources(folder):
    texts = {path.name: path.read_text() for path in compiling.SOURCES.glob("*.cu*")}
    for old, new in CHANGES.items():
        before, texts = texts, {name: re.sub(old, new, text) for name, text in texts.items()}
        assert texts != before, old
    for name, text in texts.items():
        (folder / name).write_text(text)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_sources(Path(folder))
        compiling.SOURCES = Path(folder)
        small_calls.main()
