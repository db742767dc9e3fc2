from tilegym.ops._mhc import mhc_apply_residual, mhc_gemm_rms_scale, mhc_sinkhorn
from tilegym.ops._mla import mla, mla_decoding, sparse_mla
from tilegym.ops._splitk_reduce import splitk_reduce

__all__ = [
    "mhc_apply_residual",
    "mhc_gemm_rms_scale",
    "mhc_sinkhorn",
    "mla",
    "mla_decoding",
    "sparse_mla",
    "splitk_reduce",
]
