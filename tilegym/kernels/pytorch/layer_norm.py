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
    # The dims stay apart, as a DTensor cannot flatten every sharded one.
    values, dims = widened(x), tuple(range(start_dim, end_dim))
    over_dims = (*[slice(None)] * start_dim, *[None] * len(dims))
    if mean is None or rstd is None:
        mean = values.mean(dims)
        rstd = ((values - mean[over_dims]).square().mean(dims) + eps).rsqrt()
    out = (values - mean[over_dims]) * rstd[over_dims]
    column = (*x.shape[start_dim:end_dim], *[1] * (x.ndim - end_dim))
    if weight is not None:
        out = out * (widened(weight).reshape(column) + weight_shift)
    if bias is not None:
        out = out + bias.reshape(column)
    out = out.to(x.dtype)
    return (out, mean.detach(), rstd.detach()) if return_statistics else out
