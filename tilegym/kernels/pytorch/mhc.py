import torch
from torch import Tensor

from tilegym.kernels.pytorch.common import reference, widened, without_autocast
from tilegym.kernels.shared.constants import SINKHORN_ROUNDS


@reference
def mhc_gemm_rms_scale(
    x: Tensor,
    w: Tensor,
    n: int,
    alpha_pre: float | Tensor,
    alpha_post: float | Tensor,
    alpha_res: float | Tensor,
    bias: Tensor,
) -> tuple[Tensor, Tensor]:
    x = widened(x)
    squares = x.square().mean(1, keepdim=True)
    is_zero = squares == 0
    divisor = squares.masked_fill(is_zero, 1).sqrt()  # not the root of 0, whose slope would make the gradients NaN
    with without_autocast(x):
        products, rms = (x @ w.to(x.dtype) / divisor).masked_fill(is_zero, 0), divisor.masked_fill(is_zero, 0)
    sections = zip((alpha_pre, alpha_post, alpha_res), _sections(products, n), _sections(bias, n), strict=True)
    pre, post, residual = (alpha * product + offset for alpha, product, offset in sections)
    return torch.cat((pre.sigmoid(), 2 * post.sigmoid(), residual), 1).to(bias.dtype), rms


@reference
def mhc_sinkhorn(y: Tensor, n: int, *, inplace: bool) -> Tensor:
    pre, post, residual = _sections(y, n)
    matrix = widened(residual).unflatten(1, (n, n)).log_softmax(2).softmax(1)  # the first round, safe from overflow
    for _ in range(SINKHORN_ROUNDS - 1):
        matrix = matrix / matrix.sum(2, keepdim=True)
        matrix = matrix / matrix.sum(1, keepdim=True)
    result = torch.cat((pre, post, matrix.flatten(1).to(y.dtype)), 1)
    return y.copy_(result) if inplace else result


@reference
def mhc_apply_residual(x: Tensor, f_out: Tensor, y: Tensor, n: int) -> Tensor:
    _, post, residual = _sections(widened(y), n)
    streams, matrix = widened(x).unflatten(1, (n, f_out.shape[1])), residual.unflatten(1, (n, n))
    out = post[:, :, None] * f_out[:, None]
    for source in range(n):  # not a matrix product, which TF32 would round
        out = out + matrix[:, :, source, None] * streams[:, None, source]
    return out.flatten(1).to(x.dtype)


def _sections(coefficients: Tensor, n: int) -> tuple[Tensor, ...]:
    return coefficients.split((n, n, n * n), -1)
