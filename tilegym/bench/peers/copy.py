"""The peer of an op that is bound by memory."""

import functools
import math

import torch

from tilegym.bench.contest import Yardstick
from tilegym.bench.peers.registry import Peers
from tilegym.cases import Case
from tilegym.cases.case import normal


def copy_of_the_same_bytes(case: Case, backend: str) -> Peers:
    """Ops take it by `peers_for("relu", ...)(copy_of_the_same_bytes)`. The peer's name is "copy"."""

    def build() -> Yardstick:
        with torch.device("cuda"):
            return copies(case, torch.cuda.get_device_properties().L2_cache_size)

    return {"copy": build}


def copies(case: Case, cache_bytes: int) -> Yardstick:
    """Each reads half of the case's bytes and writes the other half. There are enough that none finds them cached.

    A kernel does the copy: in a graph, `copy_` goes to the copy engine, which is a fifth slower.
    """
    count = min(math.ceil(8 * cache_bytes / case.bytes), 64)
    sources = [normal(case.elements // 2) for _ in range(count)]
    return Yardstick([functools.partial(torch.mul, source, 1) for source in sources])
