import torch.nn.functional as F
from torch import Tensor

from tilegym.backend.op import get_op
from tilegym.kernels.pytorch.common import reference
from tilegym.kernels.pytorch.gemm import gated_linear
from tilegym.kernels.pytorch.moe import fused_moe
from tilegym.kernels.pytorch.rms_norm import rms_norm
from tilegym.kernels.pytorch.router import topk_router

_TOPK_ROUTER, _FUSED_MOE = get_op("topk_router"), get_op("fused_moe")


@reference
def moe_step(
    x: Tensor,
    norm_weight: Tensor,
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
    rows = rms_norm(x, (x.shape[1],), norm_weight, eps, None, offset=offset)
    choosing = {**_TOPK_ROUTER.declared.option_defaults, "normalize": normalize}
    routing = topk_router(F.linear(rows, router_weight), top_k, **choosing)
    mixed = fused_moe(rows, w1, w2, *routing, **{**_FUSED_MOE.declared.option_defaults, "activation": activation})
    if shared_gate_weight is None or shared_up_weight is None or shared_down_weight is None:
        return x + mixed
    inner = gated_linear(rows, shared_gate_weight, shared_up_weight, activation=activation)
    weight = 1 if shared_router_weight is None else F.linear(rows, shared_router_weight).sigmoid()
    return x + (mixed + weight * F.linear(inner, shared_down_weight))
