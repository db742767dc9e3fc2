"""LayerNorm, the gated norm, activations and dropout."""

from tests.helpers import randn

TRAINABLE = {
    "gated_rms_norm": lambda n: ((randn(1, n, 96), randn(1, n, 96), randn(96), 1e-6), {}),
    "layer_norm": lambda n: ((randn(1, n, 96), 2, 3, randn(96), randn(96), 1e-5, 1.0), {}),
    "gelu": lambda n: ((randn(1, n, 96),), {}),
    "relu": lambda n: ((randn(1, n, 96),), {}),
    "geglu": lambda n: ((randn(1, n, 96),), {}),
    "dropout": lambda n: ((randn(1, n, 96), 2026, 0.25), {}),
}
