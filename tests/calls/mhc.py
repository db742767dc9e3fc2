"""The mHC ops, on three streams."""

from tests.helpers import randn


def _coefficients(n):
    return (randn(n, 96), randn(96, 15, scale=0.1), 3, randn(1), randn(1), randn(1), randn(15)), {}


TRAINABLE = {
    "mhc_gemm_rms_scale": _coefficients,
    "mhc_sinkhorn": lambda n: ((randn(n, 15), 3), {"inplace": False}),
    "mhc_apply_residual": lambda n: ((randn(n, 96), randn(n, 32), randn(n, 15), 3), {}),
}
