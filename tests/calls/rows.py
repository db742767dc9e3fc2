"""LayerNorm, the gated norm, activations and dropout."""

from tests.helpers import randn

TRAINABLE = {
    "gated_rms_norm": lambda n: ((randn(1, n, 96), randn(1, n, 96), randn(96), 1e-6), {}),
}
