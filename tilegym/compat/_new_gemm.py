from tilegym.compat.gemm import linear_gluact_linear

__all__ = ["linear_gluact_linear"]
