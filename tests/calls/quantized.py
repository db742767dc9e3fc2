import torch

from tests.helpers import DEVICE, randn
from tilegym.testing.quantized import random_weight


def _weights(variant, *shapes):
    return [random_weight(variant, *shape, group=32, device=DEVICE) for shape in shapes]


def _moe(n):
    ids = torch.randint(6, (n, 2), device=DEVICE)
    return (randn(n, 128), *_weights("mxfp4", (6, 128, 128), (6, 128, 64)), randn(n, 2), ids), {}


FORWARD_ONLY = {
    "dequantize": lambda n: ((*_weights("codebook4-nested", (n, 128)), torch.bfloat16), {}),
    "quantized_linear": lambda n: (
        (randn(1, n, 128), *_weights("uint4-zeros", (48, 128)), randn(48)),
        {"residual": randn(1, n, 48)},
    ),
    "quantized_gated_linear": lambda n: ((randn(1, n, 128), *_weights("int8", (48, 128), (48, 128))), {}),
    "quantized_qkv": lambda n: ((randn(1, n, 128), *_weights("uint4", (96, 128), (48, 128), (48, 128))), {}),
    "quantized_moe": _moe,
}
