from tilegym.cases.recurrences import CASES

__all__ = ["CASES"]
