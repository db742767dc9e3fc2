import torch

from tests.helpers import DEVICE, randn


def _targets(n):
    """Every third is ignored."""
    return torch.randint(96, (2, n), device=DEVICE).masked_fill(torch.arange(n, device=DEVICE) % 3 == 1, -100)


def _linear_loss(n):
    return (randn(2, n, 64), randn(96, 64, scale=0.2), _targets(n), randn(96), -100, 48, "mean" if n else "none"), {}


def _log_probs(n):
    return (randn(2, n, 64), randn(96, 64, scale=0.2), _targets(n), randn(96)), {"temperature": 0.8}


def _divergence(n):
    return (randn(2, n, 64), randn(96, 64, scale=0.2), randn(2, n, 32), randn(96, 32, scale=0.3)), {}


TRAINABLE = {
    "cross_entropy": lambda n: ((randn(2, n, 96), _targets(n)), {"reduction": "none", "softcap": 3.0}),
    "fused_linear_cross_entropy": _linear_loss,
    "fused_linear_log_probs": _log_probs,
    "fused_linear_divergence": _divergence,
}
