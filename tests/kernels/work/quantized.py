import functools

import torch

from tests.kernels.work.helpers import empty, serve
from tilegym import ops
from tilegym.testing.quantized import VARIANTS, random_weight


def projections(variant, *rows, dtype=torch.bfloat16, **options):
    weight = random_weight(variant, 128, 1024, **options)
    serve(ops.dequantize, weight, dtype)
    for m in rows:
        serve(ops.quantized_gated_linear, empty(m, 1024, dtype=dtype), weight, weight)


def experts(tokens):
    weights = random_weight("mxfp4", 4, 256, 256), random_weight("mxfp4", 4, 256, 128)
    routing = empty(tokens, 2), empty(tokens, 2, dtype=torch.int64)
    serve(ops.quantized_moe, empty(tokens, 256), *weights, *routing, w1_bias=empty(4, 256), interleaved=True)


def rounded_inputs():
    weight = random_weight("e4m3", 64, 18944)
    serve(ops.quantized_linear, empty(16, 18944), weight, fp8_group=18944)
    serve(ops.quantized_linear, empty(16, 18944), weight, norm_weight=empty(18944), fp8_group=128)


def core():
    weight = random_weight("e4m3", 64, 1024)
    serve(ops.dequantize, weight, torch.bfloat16)
    for m in (1, 16):
        serve(ops.quantized_linear, empty(m, 1024), weight)
    experts(1)
    experts(8)


_WEIGHT = random_weight("uint4", 512, 1024)
WORK = {
    "quantized weights": core,
    "rounded inputs": rounded_inputs,
    **{f"{variant} weights": functools.partial(projections, variant, 1, 16, 128) for variant in VARIANTS},
    "weights in odd groups": lambda: projections("uint4-zeros", 1, 64, group=40),
    "quantized weights in fp32": lambda: projections("uint4-zeros", 1, 64, dtype=torch.float32),
}
CORE = ("quantized weights", "rounded inputs")
LENGTHS = {"quantized_linear": lambda n: serve(ops.quantized_linear, empty(n, 1024), _WEIGHT)}
