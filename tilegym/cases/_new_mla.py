from tilegym.cases import mhc, mla
from tilegym.cases.case import Case

CASES: tuple[Case, ...] = (*mla.CASES, *mhc.CASES)
