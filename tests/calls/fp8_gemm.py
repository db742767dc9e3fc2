import torch

from tests.helpers import fp8, randn


def _scaled(n):
    scales = (randn(n, 2, dtype=torch.float32), randn(3, 2, dtype=torch.float32))
    return (fp8(n, 96), fp8(80, 96), *scales, [32, 64]), {}


def _gated(n):
    (A, gate, As, gate_scales, block), _ = _scaled(n)
    return (A, gate, fp8(80, 96), As / 8, gate_scales, randn(3, 2, dtype=torch.float32), block), {}


FORWARD_ONLY = {"w8a8_block_fp8_matmul": _scaled, "w8a8_gated_matmul": _gated}
