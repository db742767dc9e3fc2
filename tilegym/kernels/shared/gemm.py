"""Matrix products, alone and after an RMSNorm. The number of rows decides which of a backend's kernels serves.

One row takes the norm into its kernel. More rows are normalised first, as a kernel that scaled them on their way could
not feed the tensor cores by TMA.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tilegym._layout import empty_product
from tilegym.kernels.registration import KernelBackend
from tilegym.kernels.shared import defers
from tilegym.kernels.shared.operands import float8_problem
from tilegym.kernels.shared.rms_norm import Normalize

Kept = tuple[Tensor | None, Tensor | None]  # for the backward pass: what was activated, and the product with up


@dataclass(frozen=True)
class Norm:
    weight: Any
    eps: float
    offset: float


@dataclass(frozen=True)
class Product:
    """`out = activation(x @ weight.T + bias) * (x @ up_weight.T) + residual`. The middle three may be None."""

    weight: Any
    up_weight: Any
    bias: Any
    residual: Any
    out: Any


@dataclass(frozen=True)
class Launchers:
    """Each takes the matrix x first and, if it has one, the activation last."""

    one_row: Callable[[Tensor, Norm | None, list[Product], str | None], None]
    few_rows: Callable[[Tensor, Product, str | None], None]
    stacked: Callable[[Tensor, list[Product]], None]  # products of the same rows, with no gate or residual
    many_rows: Callable[[Tensor, Product, Kept, str | None], None]
    normalize: Normalize
    limits: defers.Projections
    float8: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None  # fills its third with `x @ weight.T`

    def project(
        self,
        x: Tensor,
        weight: Tensor,
        up_weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        activation: str | None,
        kept: Kept = (None, None),
    ) -> Tensor:
        m, (n, k) = math.prod(x.shape[:-1]), weight.shape
        result = x.new_empty((*x.shape[:-1], n))
        if m == 0 or n == 0:
            return result
        x = x.reshape(m, k)
        if k == 0:  # an array with no elements cannot be described to TMA, so sum one zero instead of nothing
            x, weight = x.new_zeros((m, 1)), x.new_zeros((n, 1))
            up_weight = None if up_weight is None else weight
        product = Product(
            weight, up_weight, bias, None if residual is None else residual.reshape(m, n), result.view(m, n)
        )
        if m > self.limits.few_rows or kept[0] is not None:
            activated, up = (None if tensor is None else tensor.view(m, n) for tensor in kept)
            self.many_rows(x, product, (activated, up), activation)
        elif _is_one_row(x, weight, up_weight):
            self.one_row(x, None, [product], activation)
        else:
            self.few_rows(x, product, activation)
        return result

    def project_normed(
        self, x: Tensor, norm: Norm, layers: list[tuple[Tensor, Any, Tensor | None]], activation: str | None
    ) -> tuple[Tensor, ...]:
        """A layer is a weight, an up weight and a bias."""
        m, k = math.prod(x.shape[:-1]), x.shape[-1]
        rows, weights = x.reshape(m, k), [weight for layer in layers for weight in layer[:2] if weight is not None]
        is_one = _is_one_row(rows, *weights)
        shares_a_launch = is_one or (len(layers) > 1 and 0 < m <= self.limits.stacked_rows)
        if not shares_a_launch or not weights[0].numel():
            normed = self._normed(x, norm)
            return tuple(self.project(normed, *layer, None, activation) for layer in layers)
        results = tuple(x.new_empty((*x.shape[:-1], layer[0].shape[0])) for layer in layers)
        pairs = zip(layers, results, strict=True)
        products = [Product(*layer, None, out.view(m, -1)) for layer, out in pairs if out.numel()]
        if is_one:
            self.one_row(rows, norm, products, activation)
        else:
            self.stacked(self._normed(rows, norm), products)
        return results

    def _normed(self, x: Tensor, norm: Norm) -> Tensor:
        out = x.new_empty(x.shape)
        self.normalize(x.shape[-1], (x, None, out, None), norm.weight, None, norm.eps, norm.offset)
        return out


def register(backend: KernelBackend, launchers: Launchers) -> None:
    project, project_normed, limits = launchers.project, launchers.project_normed, launchers.limits

    def declines_float8(a: Tensor, *_: Any) -> str | None:
        if a.element_size() > 1:
            return None
        return "it has no float8 kernel" if launchers.float8 is None else float8_problem(a)

    @backend.implements("matmul", declines=declines_float8, defers=defers.matmul)
    def matmul(a: Tensor, b: Tensor, trans_a: bool, trans_b: bool) -> Tensor:
        x, weight = a.T if trans_a else a, b if trans_b else b.T
        if launchers.float8 is not None and a.element_size() == 1:
            return launchers.float8(x, weight, empty_product(x, weight, False, True))
        return project(x, weight, None, None, None, None)

    @backend.implements("linear", defers=limits.linear)
    def linear(
        x: Tensor, weight: Tensor, bias: Tensor | None, *, activation: str | None, residual: Tensor | None
    ) -> Tensor:
        return project(x, weight, None, bias, residual, activation)

    @backend.implements("gated_linear", defers=limits.gated_linear)
    def gated_linear(x: Tensor, gate_weight: Tensor, up_weight: Tensor, *, activation: str) -> Tensor:
        return project(x, gate_weight, up_weight, None, None, activation)

    @backend.implements_training_op
    def projection_forward(
        x: Tensor,
        weight: Tensor,
        up_weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        activation: str,
        keeps_up: bool,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        shape = (*x.shape[:-1], weight.shape[0])
        kept = (x.new_empty(shape), x.new_empty(shape) if keeps_up else None)
        return project(x, weight, up_weight, bias, residual, activation, kept), *kept

    @backend.implements("norm_linear", defers=limits.norm_linear)
    def norm_linear(
        x: Tensor, norm_weight: Tensor, eps: float, weight: Tensor, bias: Tensor | None, *, offset: float
    ) -> Tensor:
        return project_normed(x, Norm(norm_weight, eps, offset), [(weight, None, bias)], None)[0]

    @backend.implements("norm_gated_linear", defers=limits.norm_gated_linear)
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
        return project_normed(x, Norm(norm_weight, eps, offset), [(gate_weight, up_weight, None)], activation)[0]

    @backend.implements("norm_qkv", defers=limits.norm_qkv)
    def norm_qkv(x: Tensor, norm_weight: Tensor, eps: float, *parameters: Any, offset: float) -> tuple[Tensor, ...]:
        layers = [(weight, None, bias) for weight, bias in zip(parameters[:3], parameters[3:], strict=True)]
        return project_normed(x, Norm(norm_weight, eps, offset), layers, None)


def _is_one_row(x: Tensor, *weights: Tensor | None) -> bool:
    return x.shape[0] == 1 and all(weight is None or weight.stride(1) == 1 for weight in weights)
