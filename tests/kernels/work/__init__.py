"""Calls that reach every kernel of a backend, for tests that collect the launches and run none.

Each file has `WORK`, the names in it that are enough to reach its kernels (`CORE`), and work of any length (`LENGTHS`).
It sets `ON_TRITON` if Triton has its kernels too. Work with "fp8" in its name has to be declined before sm_90.
"""

import pytest

from tilegym._modules import import_all_in

THOROUGH_TARGETS = (86, 89, "sm_86", "sm_89")  # sm_80 has their instructions, and sm_120 their shared memory


def _gathered(modules):
    work, lengths = (
        {name: work for module in modules for name, work in getattr(module, table, {}).items()}
        for table in ("WORK", "LENGTHS")
    )
    return work, lengths, [name for module in modules for name in getattr(module, "CORE", ())]


WORK, LENGTHS, CORE = _gathered(import_all_in(__name__))
ON_TRITON = _gathered([module for module in import_all_in(__name__) if getattr(module, "ON_TRITON", False)])


def each_build(targets, works=WORK, usual=()):
    """Every piece of work for every target. Beyond `CORE` and the `usual` pairs, they are for a thorough run."""

    def is_usual(work, target):
        return (work in CORE and target not in THOROUGH_TARGETS) or (work, target) in usual

    pairs = [
        pytest.param(work, target, marks=() if is_usual(work, target) else pytest.mark.thorough)
        for target in targets
        for work in works
    ]
    return pytest.mark.parametrize(("work", "target"), pairs)


each_first_length = pytest.mark.parametrize(
    "first", [1, *(pytest.param(n, marks=pytest.mark.thorough) for n in (101, 3990))]
)
