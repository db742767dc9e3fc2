"""Named inputs of real models' sizes, with the least work that each takes."""

from tilegym.cases import attention, gemm, loss, moe, rows
from tilegym.cases.case import Case

CASES: tuple[Case, ...] = (*rows.CASES, *gemm.CASES, *attention.CASES, *moe.CASES, *loss.CASES)
