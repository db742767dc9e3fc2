import torch

from tilegym.testing.tiles import DTYPES

__all__ = ["float64"]

float64 = DTYPES[torch.float64]
