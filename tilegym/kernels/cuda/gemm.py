"""The launchers of `gemm_one_row.cu` and `gemm_few_rows.cu`."""

import math
from ctypes import c_float, c_int32
from typing import Any

from torch import Tensor

from tilegym.configs.cuda import few_rows
from tilegym.configs.cuda import row_stream as configs
from tilegym.kernels.cuda.launch import ELEMENTS, get_kernel
from tilegym.kernels.cuda.registration import implements
from tilegym.kernels.cuda.row_stream import are_aligned, defers_outside_a_step, launch_rows, on_boundary, problem_with
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.gemm import Norm, Product


def launch_products(x: Tensor, norm: Norm | None, products: list[Product], activation: str | None) -> None:
    gains, eps, offset = (None, 0.0, 0.0) if norm is None else (norm.weight, norm.eps, norm.offset)
    structs, results, is_gated = [], 0, products[0].up_weight is not None
    for each in products:
        weights = map(on_boundary, (each.weight, each.up_weight))
        structs.append((*weights, each.bias, each.residual, each.out, results, each.weight.shape[0]))
        results += each.weight.shape[0]
    arguments = (tuple(structs), on_boundary(x), on_boundary(gains), c_float(eps), c_float(offset), c_int32(results))
    has_copies = not are_aligned(gains, [(each.weight, each.up_weight) for each in products])
    depth, tokens = x.shape[-1], math.prod(x.shape[:-1])
    macros: dict[str, Any] = {"DEPTH": depth, "PRODUCTS": len(products), "ACTIVATION": activation or "identity"}
    macros |= {"GATED": int(is_gated), "NORMED": int(norm is not None)}
    if tokens == 1:
        function, team = ("gemm_one_row.cu", "project_row"), configs.team_for(depth)
        launch_rows(function, x, results, 1 + is_gated, team, *arguments, has_copies=has_copies, **macros)
        return
    team, layout = few_rows.layout(gpu_of(x), results, 1 + is_gated, depth)
    macros |= {"ELEMENT": ELEMENTS[x.dtype], "WARPS": team.warps, "WIDTH": team.width, "STAGES": layout.stages}
    kernel = get_kernel("gemm_few_rows.cu", "project_rows", awaits_inputs=not has_copies, **macros)
    kernel.launch(x.get_device(), layout.blocks, 32 * team.warps, layout.shared_bytes, *arguments, c_int32(tokens))


def _project(x: Tensor, norm: Norm | None, activation: str | None, *layers: tuple[Any, ...]) -> tuple[Tensor, ...]:
    """A layer is a weight, an up weight, a bias and a residual."""
    products = [Product(*layer, x.new_empty((*x.shape[:-1], layer[0].shape[0]))) for layer in layers]  # type: ignore[call-arg]
    launch_products(x, norm, products, activation)
    return tuple(product.out for product in products)


def _declines(x: Tensor, *args: Any, **options: Any) -> str | None:
    others = (each for each in (*args, *options.values()) if isinstance(each, Tensor))
    return problem_with(x, *others, most_rows=few_rows.MOST_ROWS if x.shape[-1] <= few_rows.DEEPEST else 1)


def _serves(op: str) -> Any:
    return implements(op, declines=_declines, defers=defers_outside_a_step, leads=True)


@_serves("linear")
def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, *, activation: str | None, residual: Tensor | None
) -> Tensor:
    return _project(x, None, activation, (weight, None, bias, residual))[0]


@_serves("gated_linear")
def gated_linear(x: Tensor, gate_weight: Tensor, up_weight: Tensor, *, activation: str) -> Tensor:
    return _project(x, None, activation, (gate_weight, up_weight, None, None))[0]


@_serves("norm_linear")
def norm_linear(x: Tensor, gains: Tensor, eps: float, weight: Tensor, bias: Tensor | None, *, offset: float) -> Tensor:
    return _project(x, Norm(gains, eps, offset), None, (weight, None, bias, None))[0]


@_serves("norm_gated_linear")
def norm_gated_linear(x: Tensor, gains: Tensor, eps: float, *weights: Tensor, offset: float, activation: str) -> Tensor:
    return _project(x, Norm(gains, eps, offset), activation, (*weights, None, None))[0]


@_serves("norm_qkv")
def norm_qkv(x: Tensor, gains: Tensor, eps: float, *parameters: Any, offset: float) -> tuple[Tensor, ...]:
    layers = ((weight, None, bias, None) for weight, bias in zip(parameters[:3], parameters[3:], strict=True))
    return _project(x, Norm(gains, eps, offset), None, *layers)
