import torch

from tests.helpers import randn


def _wide(*shape):
    return randn(*shape, dtype=torch.float32, scale=0.3)


FORWARD_ONLY = {
    "lora_shrink": lambda n: (
        (randn(n, 96), [_wide(16, 96), _wide(5, 96)]),
        {"part_features": 64, "norm_weight": randn(96)},
    ),
    "lora_expand": lambda n: (
        (_wide(2, n, 21), [_wide(80, 16), _wide(48, 5)], [randn(n, 80), randn(n, 48)]),
        {"scales": [2.0, 0.5], "gains": [None, _wide(48)], "biases": [randn(80), None]},
    ),
}
