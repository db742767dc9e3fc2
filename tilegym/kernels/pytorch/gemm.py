import torch
import torch.nn.functional as F
from torch import Tensor

from tilegym.kernels.pytorch.activation import activate
from tilegym.kernels.pytorch.common import reference, without_autocast


@reference
def matmul(a: Tensor, b: Tensor, trans_a: bool, trans_b: bool) -> Tensor:
    a, b = a.T if trans_a else a, b.T if trans_b else b
    if a.element_size() > 1:
        return a @ b
    with without_autocast(a):
        limit = torch.finfo(a.dtype).max
        return (a.float() @ b.float()).clamp(-limit, limit).to(a.dtype)


@reference
def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, *, activation: str | None, residual: Tensor | None
) -> Tensor:
    out = activate(F.linear(x, weight, bias), activation)
    return out if residual is None else out + residual


@reference
def gated_linear(x: Tensor, gate_weight: Tensor, up_weight: Tensor, *, activation: str) -> Tensor:
    return activate(F.linear(x, gate_weight), activation) * F.linear(x, up_weight)
