import torch

from tests.kernels.work.helpers import empty, serve, trained
from tilegym import ops


def projections(m, n, k, dtype=torch.bfloat16):
    x, weight = empty(m, k, dtype=dtype), empty(n, k, dtype=dtype)
    serve(ops.linear, x, weight, empty(n, dtype=dtype), activation="gelu", residual=empty(m, n, dtype=dtype))
    serve(ops.gated_linear, x, weight, weight)


ON_TRITON = True
WORK = {
    "one row": lambda: projections(1, 4096, 4096),
    "few rows": lambda: projections(16, 4096, 4096),
    "split depth": lambda: projections(5, 512, 4096, torch.float16),
    "64 rows": lambda: projections(64, 3584, 4096),
    "128 rows": lambda: projections(128, 18944, 1024),
    "256 rows": lambda: projections(256, 3584, 18944),
    "unaligned rows": lambda: projections(100, 500, 300),
    "fp32 rows": lambda: projections(128, 128, 128, torch.float32),
    "small gemm": lambda: projections(300, 512, 320),
    "unaligned gemm": lambda: projections(300, 500, 300),
    "large gemm": lambda: projections(2048, 2048, 1024),
    "fp32 gemm": lambda: projections(384, 128, 128, torch.float32),
    "train large gemm": trained(lambda: projections(2048, 2048, 1024)),
}
CORE = ("split depth", "small gemm")
LENGTHS = {
    "gemm": lambda n: serve(ops.linear, empty(n, 256), empty(8192, 256)),
    "gated gemm": lambda n: serve(ops.gated_linear, empty(n, 3584), *empty(2, 18944, 3584)),
}
