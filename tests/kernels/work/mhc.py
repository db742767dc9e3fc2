"""The mHC ops."""

import torch

from tests.kernels.work.helpers import empty, serve, trained
from tilegym import ops


def layer(tokens, n=4, width=2048, dtype=torch.bfloat16):
    x, y = empty(tokens, n * width, dtype=dtype), empty(tokens, 2 * n + n * n, dtype=dtype)
    serve(ops.mhc_gemm_rms_scale, x, empty(n * width, y.shape[1], dtype=dtype), n, 1.0, 1.0, 1.0, y[0])
    serve(ops.mhc_sinkhorn, y, n)
    serve(ops.mhc_apply_residual, x, empty(tokens, width, dtype=dtype), y, n)


def with_fp32_weights():
    serve(ops.mhc_gemm_rms_scale, empty(64, 8192), empty(8192, 24, dtype=torch.float32), 4, 1.0, 1.0, 1.0, empty(24))


@trained
def train(tokens, n=4, width=2048, dtype=torch.bfloat16):
    x, y = empty(tokens, n * width, dtype=dtype), empty(tokens, 2 * n + n * n, dtype=dtype)
    w, alphas = empty(n * width, y.shape[1], dtype=dtype), (empty(1, dtype=dtype) for _ in range(3))
    serve(ops.mhc_gemm_rms_scale, x, w, n, *alphas, y[0])
    serve(ops.mhc_sinkhorn, y, n, inplace=False)
    serve(ops.mhc_apply_residual, x, empty(tokens, width, dtype=dtype), y, n)


WORK = {
    "mhc": lambda: layer(64),
    "mhc with fp32 weights": with_fp32_weights,
    "train mhc": lambda: train(64),
    "train mhc with fp32 weights": trained(with_fp32_weights),
    "train mhc in fp16": lambda: train(64, dtype=torch.float16),
    "train mhc on many streams": lambda: [train(64, n, 256) for n in (8, 12)],
}
CORE = ("mhc", "train mhc")
LENGTHS = {"mhc": layer, "train mhc": lambda tokens: train(tokens, width=256)}
