"""Seed-OSS: Llama with dropout at the end of each branch."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from tilegym.transformers.family import Family
from tilegym.transformers.layers import activation_of, is_activation_watched
from tilegym.transformers.mlps import gated_mlp


def mlp_with_dropout(module: Any, x: Tensor) -> Tensor:
    if activation_of(module) is None or is_activation_watched(module):
        return type(module).forward(module, x)
    return F.dropout(gated_mlp(module, x), module.residual_dropout, module.training)


class SeedOss(Family):
    name, prefix = "seed_oss", "SeedOss"
    mlp = staticmethod(mlp_with_dropout)
    noise = (*Family.noise, "residual_dropout")


FAMILY = SeedOss()
