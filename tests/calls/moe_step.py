import torch

from tests.helpers import DEVICE, randn


def sure_router(experts, hidden, dtype=torch.bfloat16):
    """Its logits are multiples of one feature, and far enough apart that no rounding changes their order."""
    factors = 2 * 0.96 ** torch.randperm(experts).double()
    factors[::2] *= -1
    return torch.nn.functional.pad(factors[:, None], (0, hidden - 1)).to(DEVICE, dtype)


def shared_expert(hidden, width, dtype=torch.bfloat16):
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width), "router": (1, hidden)}
    return {f"shared_{name}_weight": randn(*x, dtype=dtype, scale=x[1] ** -0.5) for name, x in shapes.items()}


def _moe_step(n):
    experts = (sure_router(6, 96), randn(6, 64, 96, scale=0.1), randn(6, 96, 32, scale=0.2))
    return (randn(n, 96), randn(96), 1e-6, *experts, 2), {"normalize": True, **shared_expert(96, 48)}


FORWARD_ONLY = {"moe_step": _moe_step}
