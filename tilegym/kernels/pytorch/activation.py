import torch.nn.functional as F
from torch import Tensor

from tilegym.kernels.pytorch.common import reference


def activate(x: Tensor, activation: str | None) -> Tensor:
    if activation is None:
        return x
    if activation == "silu":
        return F.silu(x)
    if activation == "relu":
        return F.relu(x)
    return F.gelu(x, approximate="tanh" if activation == "gelu_tanh" else "none")


@reference
def gated_activation(gate: Tensor, up: Tensor, *, activation: str) -> Tensor:
    return activate(gate, activation) * up


@reference
def silu_and_mul(input: Tensor, out: Tensor | None) -> Tensor:
    half = input.shape[-1] // 2
    result = F.silu(input[..., :half]) * input[..., half:]
    return result if out is None else out.copy_(result)


@reference
def gelu(input: Tensor, approximate: str) -> Tensor:
    return F.gelu(input, approximate=approximate)


@reference
def relu(x: Tensor) -> Tensor:
    return F.relu(x)


@reference
def geglu(input: Tensor, dim: int, approximate: str) -> Tensor:
    up, gate = input.tensor_split(2, dim)
    return up * F.gelu(gate, approximate=approximate)
