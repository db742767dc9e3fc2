from tilegym.cases import grouped_gemm, quantize
from tilegym.cases.case import Case

CASES: tuple[Case, ...] = (*grouped_gemm.CASES, *quantize.CASES)
