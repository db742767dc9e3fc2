"""Products of many matrices, products of float8, and what prepares their operands."""

import torch

from tests.helpers import fp8, randn, tensor


def _scaled(n):
    scales = (randn(n, 2, dtype=torch.float32), randn(3, 2, dtype=torch.float32))
    return (fp8(n, 96), fp8(80, 96), *scales, [32, 64]), {}


TRAINABLE = {
    "bmm": lambda n: ((randn(2, n, 96), randn(2, 96, 48)), {}),
    "group_gemm": lambda n: (([randn(n, 96), randn(2 * n, 32)], [randn(48, 96), randn(80, 32)]), {"transpose_b": True}),
    "ragged_bmm": lambda n: ((randn(n, 96), randn(3, 96, 48), tensor([n // 7, n // 3, n // 3, n], torch.int32)), {}),
    "transpose": lambda n: ((randn(n, 96),), {}),
}
FORWARD_ONLY = {
    "per_token_group_quant_fp8": lambda n: ((randn(2, n, 96), 64), {}),
    "w8a8_block_fp8_matmul": _scaled,
    "nvfp4_quantize": lambda n: ((randn(n, 96), 3.0), {}),
}
