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

_CORE = (rows, gemm, attention, moe, loss)
_CATALOGUE = (norms_and_activations, grouped_gemm, quantize, moe_parts, paged, mla, mhc, recurrences)
CASES: tuple[Case, ...] = tuple(case for family in (*_CORE, *_CATALOGUE) for case in family.CASES)
