import torch
import torch.nn.functional as F
from torch import Tensor

from tilegym.kernels.pytorch.activation import activate
from tilegym.kernels.pytorch.common import reference, widened, without_autocast


def _wide_product(A: Tensor, B: Tensor, As: Tensor, Bs: Tensor, block_size: list[int]) -> Tensor:
    down, across = (
        torch.arange(size, device=A.device) // block for size, block in zip(B.shape, block_size, strict=True)
    )
    x, weight = widened(A), widened(B)
    with without_autocast(A):
        return F.linear(x * As.to(x.dtype)[..., across], weight * Bs.to(x.dtype)[down][:, across])


@reference
def w8a8_block_fp8_matmul(
    A: Tensor,
    B: Tensor,
    As: Tensor,
    Bs: Tensor,
    block_size: list[int],
    output_dtype: torch.dtype,
    *,
    bias: Tensor | None,
    residual: Tensor | None,
) -> Tensor:
    out = _wide_product(A, B, As, Bs, block_size)
    for term in (bias, residual):
        out = out if term is None else out + term
    return out.to(output_dtype)


@reference
def w8a8_gated_matmul(
    A: Tensor,
    gate: Tensor,
    up: Tensor,
    As: Tensor,
    gate_scales: Tensor,
    up_scales: Tensor,
    block_size: list[int],
    output_dtype: torch.dtype,
    *,
    activation: str,
) -> Tensor:
    A = widened(A)  # once, as autograd cannot add gradients in float8
    activated = activate(_wide_product(A, gate, As, gate_scales, block_size), activation)
    return (activated * _wide_product(A, up, As, up_scales, block_size)).to(output_dtype)
