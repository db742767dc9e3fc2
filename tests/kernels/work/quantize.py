from tests.kernels.work.helpers import empty, serve
from tilegym import ops


def quantizers(rows):
    serve(ops.per_token_group_quant_fp8, empty(rows, 2048))
    serve(ops.nvfp4_quantize, empty(rows, 2880))


WORK = {
    "fp8 groups": lambda: serve(ops.per_token_group_quant_fp8, empty(64, 2048)),
    "normed fp8 groups": lambda: [
        serve(ops.rms_norm_quant_fp8, empty(64, 3584), empty(3584), 1e-6, size) for size in (128, 3584)
    ],
    "long fp8 rows": lambda: serve(ops.per_token_group_quant_fp8, empty(64, 18944), 18944),
    "nvfp4": lambda: serve(ops.nvfp4_quantize, empty(64, 2880)),
}
CORE = ("fp8 groups", "normed fp8 groups", "long fp8 rows", "nvfp4")
LENGTHS = {"quantizers": quantizers}
