from tilegym.cases.case import Case

CASES: tuple[Case, ...] = ()
