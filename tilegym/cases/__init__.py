"""Named inputs of real models' sizes, with the least work that each takes."""

from tilegym.cases import (
    attention,
    gemm,
    grouped_gemm,
    loss,
    mhc,
    mla,
    moe,
    moe_parts,
    norms_and_activations,
    paged,
    quantize,
    recurrences,
    rows,
)
from tilegym.cases.case import Case

# No run of these is recorded yet, so they have no thresholds.
UNRECORDED: tuple[Case, ...] = tuple(
    case
    for family in (norms_and_activations, grouped_gemm, quantize, moe_parts, paged, mla, mhc, recurrences)
    for case in family.CASES
)
CASES: tuple[Case, ...] = (*rows.CASES, *gemm.CASES, *attention.CASES, *moe.CASES, *loss.CASES, *UNRECORDED)
