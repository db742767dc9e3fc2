import torch

from tests.kernels.work.helpers import empty, serve
from tilegym import ops

FLOAT8 = torch.float8_e4m3fn


def scaled(m, k=256, block=128, dtype=None):
    scales = (empty(rows, -(-k // block), dtype=torch.float32) for rows in (m, 2048 // block))
    serve(
        ops.w8a8_block_fp8_matmul, empty(m, k, dtype=FLOAT8), empty(2048, k, dtype=FLOAT8), *scales, [block] * 2, dtype
    )


def layer(m, block):
    x, weight = empty(m, 256, dtype=FLOAT8), empty(2048, 256, dtype=FLOAT8)
    rows, scales = (empty(size, 256 // block[1], dtype=torch.float32) for size in (m, 2048 // block[0]))
    serve(ops.w8a8_gated_matmul, x, weight, weight, rows, scales, scales, block, torch.bfloat16)
    terms = {"bias": empty(2048), "residual": empty(m, 2048)}
    serve(ops.w8a8_block_fp8_matmul, x, weight, rows, scales, block, torch.bfloat16, **terms)


WORK = {
    "fp8 layers": lambda: (layer(1024, [128, 128]), layer(1024, [1, 256])),
    "fp8 gemm": lambda: scaled(1024),
    "fp8 gemm of few rows": lambda: scaled(16),
    "odd fp8 gemms": lambda: (scaled(100, 200, 32), scaled(100, dtype=torch.float32)),
    "fp8 matmul": lambda: serve(ops.matmul, *[empty(1024, 1024, dtype=torch.float8_e5m2)] * 2),
}
CORE = ("fp8 gemm", "fp8 matmul")
LENGTHS = {"fp8 gemm": scaled}
