"""The launcher of `moe_step.cu`."""

from ctypes import c_float
from typing import Any

from torch import Tensor

from tilegym.configs.cuda import row_stream as configs
from tilegym.kernels.cuda.gemm import launch_products
from tilegym.kernels.cuda.registration import implements
from tilegym.kernels.cuda.row_stream import are_aligned, defers_outside_a_step, launch_rows, on_boundary, problem_with
from tilegym.kernels.shared.gemm import Norm, Product

_MAX_EXPERTS = 512


def _declines(
    x: Tensor, gains: Tensor, eps: float, router: Tensor, w1: Tensor, w2: Tensor, top_k: int, **options: Any
) -> str | None:
    if problem := problem_with(
        x, gains, router, w1, w2, *(each for each in options.values() if isinstance(each, Tensor))
    ):
        return problem
    inner, shared = w2.shape[2], _width_of(options["shared_down_weight"])
    if len(router) > _MAX_EXPERTS or inner % 8 or shared % 8:
        return f"it takes up to {_MAX_EXPERTS} experts, whose widths are multiples of 8"
    fits = configs.team_for_experts(top_k, inner, shared) is not None
    return None if fits else "a block's registers cannot hold the inner rows of that many experts"


@implements("moe_step", declines=_declines, defers=defers_outside_a_step, leads=True)
def moe_step(
    x: Tensor,
    gains: Tensor,
    eps: float,
    router_weight: Tensor,
    w1: Tensor,
    w2: Tensor,
    top_k: int,
    *,
    offset: float,
    normalize: bool,
    activation: str,
    shared_gate_weight: Tensor | None,
    shared_up_weight: Tensor | None,
    shared_down_weight: Tensor | None,
    shared_router_weight: Tensor | None,
) -> Tensor:
    (experts, hidden, width), shared_width = w2.shape, _width_of(shared_down_weight)
    logits, inner, out = x.new_empty(experts + 1), x.new_empty(top_k * width + shared_width), x.new_empty(x.shape)
    routers = [(router_weight, logits), (shared_router_weight, logits[experts:])]
    products = [Product(weight, None, None, None, own) for weight, own in routers if weight is not None]
    launch_products(x, Norm(gains, eps, offset), products, None)

    first, second = (w1, shared_gate_weight, shared_up_weight), (w2, shared_down_weight)
    settings: dict[str, Any] = {
        "EXPERTS": experts,
        "TOP_K": top_k,
        "HIDDEN": hidden,
        "INNER": width,
        "SHARED": shared_width,
    }
    settings |= {"NORMALIZE": int(normalize), "has_copies": not are_aligned(gains, first, second)}
    arguments = (*map(on_boundary, (*first, x, gains)), logits, inner, c_float(eps), c_float(offset))
    team = configs.team_for(hidden)
    launch_rows(("moe_step.cu", "experts_gate"), x, len(inner), 2, team, *arguments, **settings, ACTIVATION=activation)

    arguments = (*map(on_boundary, second), inner, logits, x, out)
    down_team = configs.team_for_experts(top_k, width, shared_width)
    assert down_team is not None
    launch_rows(("moe_step.cu", "experts_down"), x, hidden, 1, down_team, *arguments, **settings, ROUTERS=len(products))
    return out


def _width_of(down: Tensor | None) -> int:
    return 0 if down is None else down.shape[1]
