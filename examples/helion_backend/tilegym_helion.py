"""A plug-in backend: softmax in Helion. tilegym imports this when the backend "helion" is first named or listed."""

import os

import helion
import helion.language as hl
import torch
from torch import Tensor

import tilegym

MAX_WIDTH = 16384  # a block holds a whole row

_IS_INTERPRETED = os.environ.get("HELION_INTERPRET") == "1"


@helion.kernel(config=helion.Config(block_sizes=[1]), static_shapes=False)
def softmax_rows(x: Tensor) -> Tensor:
    out = torch.empty_like(x)
    for rows in hl.tile(x.size(0)):
        values = x[rows, :].float()
        weights = torch.exp(values - values.amax(1, keepdim=True))
        out[rows, :] = (weights / weights.sum(1, keepdim=True)).to(x.dtype)
    return out


def unavailable_reason() -> str | None:
    """Optional. `tilegym info` shows the reason."""
    return None if torch.cuda.is_available() or _IS_INTERPRETED else "it needs a GPU, or HELION_INTERPRET=1"


def declines(x: Tensor, dim: int) -> str | None:
    if not (x.is_cuda or _IS_INTERPRETED) or x.dtype == torch.float64:
        return "it takes 16-bit and 32-bit floats on a GPU"
    if x.requires_grad and torch.is_grad_enabled():
        return "it has no backward"
    if x.ndim == 0 or dim % x.ndim != x.ndim - 1 or x.numel() == 0 or x.shape[-1] > MAX_WIDTH:
        return f"it takes rows of 1 to {MAX_WIDTH} along the last dim"
    return None


@tilegym.register_impl("softmax", "helion", declines=declines)
def softmax(x: Tensor, dim: int) -> Tensor:
    return softmax_rows(x.reshape(-1, x.shape[-1]).contiguous()).view(x.shape)
