from tilegym.cases.paged import CASES

__all__ = ["CASES"]
