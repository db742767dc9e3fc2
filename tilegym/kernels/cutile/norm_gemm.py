"""An RMSNorm and the projections that follow it. One row takes one kernel (`gemv.py`).

More rows are normalised first, as a kernel that scaled them on their way could not feed the tensor cores by TMA.
"""

import math
from typing import Any

from torch import Tensor

from tilegym.kernels.cutile.gemm import gated_yields, linear_yields, project, untuned
from tilegym.kernels.cutile.gemv import Norm, Product, launch_gemv, suits_gemv
from tilegym.kernels.cutile.norm import rms_norm
from tilegym.kernels.cutile.registration import implements
from tilegym.kernels.cutile.skinny_gemm import MAX_STACKED_ROWS, launch_stacked


def _qkv_yields(x: Tensor, norm_weight: Tensor, eps: float, weight: Tensor, *_: Any, **__: Any) -> str | None:
    return untuned(x, weight) if math.prod(x.shape[:-1]) <= MAX_STACKED_ROWS else linear_yields(x, weight)


@implements("norm_linear", yields=lambda x, norm_weight, eps, weight, *_, **__: linear_yields(x, weight))
def norm_linear(
    x: Tensor, norm_weight: Tensor, eps: float, weight: Tensor, bias: Tensor | None, *, offset: float
) -> Tensor:
    return _project(x, Norm(norm_weight, eps, offset), [(weight, None, bias)], None)[0]


@implements("norm_gated_linear", yields=lambda x, norm_weight, eps, weight, *_, **__: gated_yields(x, weight))
def norm_gated_linear(
    x: Tensor,
    norm_weight: Tensor,
    eps: float,
    gate_weight: Tensor,
    up_weight: Tensor,
    *,
    offset: float,
    activation: str,
) -> Tensor:
    return _project(x, Norm(norm_weight, eps, offset), [(gate_weight, up_weight, None)], activation)[0]


@implements("norm_qkv", yields=_qkv_yields)
def norm_qkv(x: Tensor, norm_weight: Tensor, eps: float, *parameters: Any, offset: float) -> tuple[Tensor, ...]:
    layers = [(weight, None, bias) for weight, bias in zip(parameters[:3], parameters[3:], strict=True)]
    return _project(x, Norm(norm_weight, eps, offset), layers, None)


def _project(
    x: Tensor, norm: Norm, layers: list[tuple[Tensor, Any, Tensor | None]], activation: str | None
) -> tuple[Tensor, ...]:
    """A layer is a weight, an up weight and a bias."""
    m, k = math.prod(x.shape[:-1]), x.shape[-1]
    rows, weights = x.reshape(m, k), [weight for layer in layers for weight in layer[:2] if weight is not None]
    is_one = suits_gemv(rows, *weights)
    shares_a_launch = is_one or (len(layers) > 1 and 0 < m <= MAX_STACKED_ROWS)
    if not shares_a_launch or not all(weight.numel() for weight in weights):
        normed = rms_norm(x, (k,), norm.weight, norm.eps, None, offset=norm.offset)
        return tuple(project(normed, *layer, None, activation) for layer in layers)
    results = tuple(x.new_empty((*x.shape[:-1], layer[0].shape[0])) for layer in layers)
    products = [Product(*layer, None, out.view(m, -1)) for layer, out in zip(layers, results, strict=True)]
    if is_one:
        launch_gemv(rows, norm, products, activation)
    else:
        launch_stacked(rms_norm(rows, (k,), norm.weight, norm.eps, None, offset=norm.offset), products)
    return results
