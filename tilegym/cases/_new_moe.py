from tilegym.cases.moe_parts import CASES

__all__ = ["CASES"]
