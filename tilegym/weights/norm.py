"""An RMSNorm's weight and settings."""

from typing import Any, NamedTuple

from torch import Tensor

from tilegym import ops


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    offset: float = 0.0

    def __call__(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, None, self.weight, self.eps, offset=self.offset)


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else norm(x)


def as_keywords(norm: Norm | None) -> dict[str, Any]:
    """For the ops whose norm is optional."""
    return {} if norm is None else {"norm_weight": norm.weight, "eps": norm.eps, "offset": norm.offset}
