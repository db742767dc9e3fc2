from typing import Any

from torch import Tensor

from tilegym.kernels.pytorch.common import reference, widened


@reference
def layer_norm(
    x: Tensor,
    start_dim: int,
    end_dim: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    weight_shift: float,
    *,
    mean: Tensor | None,
    rstd: Tensor | None,
    return_statistics: bool,
) -> Any:
    values = widened(x).flatten(start_dim, end_dim - 1)
    if mean is None or rstd is None:
        mean = values.mean(start_dim)
        rstd = ((values - mean.unsqueeze(start_dim)).square().mean(start_dim) + eps).rsqrt()
    out = (values - mean.unsqueeze(start_dim)) * rstd.unsqueeze(start_dim)
    column = (values.shape[start_dim], *[1] * (x.ndim - end_dim))
    if weight is not None:
        out = out * (widened(weight).reshape(column) + weight_shift)
    if bias is not None:
        out = out + bias.reshape(column)
    out = out.reshape(x.shape).to(x.dtype)
    return (out, mean.detach(), rstd.detach()) if return_statistics else out
