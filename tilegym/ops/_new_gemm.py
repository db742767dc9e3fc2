from tilegym.ops._grouped_gemm import bmm, group_gemm, ragged_bmm
from tilegym.ops._quantize import nvfp4_quantize, per_token_group_quant_fp8, w8a8_block_fp8_matmul
from tilegym.ops._transpose import transpose

__all__ = [
    "bmm",
    "group_gemm",
    "nvfp4_quantize",
    "per_token_group_quant_fp8",
    "ragged_bmm",
    "transpose",
    "w8a8_block_fp8_matmul",
]
