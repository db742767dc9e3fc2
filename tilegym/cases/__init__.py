"""Named inputs of real models' sizes, with the least work that each takes."""

from tilegym.cases import (
    _new_gemm,
    _new_mla,
    _new_moe,
    _new_paged,
    _new_recurrences,
    _new_rows,
    attention,
    gemm,
    loss,
    moe,
    rows,
)
from tilegym.cases.case import Case

# No run of these is recorded yet, so they have no thresholds.
UNRECORDED: tuple[Case, ...] = (
    *_new_rows.CASES,
    *_new_gemm.CASES,
    *_new_moe.CASES,
    *_new_paged.CASES,
    *_new_mla.CASES,
    *_new_recurrences.CASES,
)
CASES: tuple[Case, ...] = (*rows.CASES, *gemm.CASES, *attention.CASES, *moe.CASES, *loss.CASES, *UNRECORDED)
