"""The whole second half of a layer with experts, for decoding."""

from torch import Tensor

from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.ops._checks import (
    autocast,
    check_activation,
    check_flag,
    check_int,
    check_like,
    check_shape,
    check_tensor,
    checked_float,
)

_MOE_STEP = get_op("moe_step")


@built_in(
    _MOE_STEP,
    "Tensor x, Tensor norm_weight, float eps, Tensor router_weight, Tensor w1, Tensor w2, int top_k, float offset, "
    "bool normalize, str activation, Tensor? shared_gate_weight, Tensor? shared_up_weight, Tensor? shared_down_weight, "
    "Tensor? shared_router_weight",
    lambda x, *_, **__: x.new_empty(x.shape),
)
def moe_step(
    x: Tensor,
    norm_weight: Tensor,
    eps: float,
    router_weight: Tensor,
    w1: Tensor,
    w2: Tensor,
    top_k: int,
    *,
    offset: float = 0.0,
    normalize: bool = False,
    activation: str = "silu",
    shared_gate_weight: Tensor | None = None,
    shared_up_weight: Tensor | None = None,
    shared_down_weight: Tensor | None = None,
    shared_router_weight: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`x` plus what its experts make of `rms_norm(x, None, norm_weight, eps, offset=offset)`, chosen by a softmax.

    It stands for that norm, the router's `linear`, `topk_router` and `fused_moe`. It has no backward kernel.

    Args:
        x: `[T,H]`, in any float dtype.
        norm_weight: `[H]`, in any float dtype.
        router_weight: `[E,H]`, in x's dtype like all the other weights.
        w1, w2: as in `fused_moe`, and so is `activation`.
        top_k: as in `topk_router`, and so is `normalize`.
        shared_gate_weight, shared_up_weight, shared_down_weight: `[S,H]`, `[S,H]` and `[H,S]`: an expert that every
            token takes too.
        shared_router_weight: `[1,H]`. The sigmoid of its logit weighs that expert, which otherwise weighs 1.

    Returns:
        `[T,H]` in x's dtype.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or only a part of the shared
            expert is given.

    Example:
        >>> router, w1, w2 = torch.randn(8, 64), torch.randn(8, 2 * 32, 64), torch.randn(8, 64, 32)
        >>> ops.moe_step(torch.randn(1, 64), torch.ones(64), 1e-6, router, w1, w2, 2, normalize=True).shape
        torch.Size([1, 64])
    """
    given = (shared_gate_weight, shared_up_weight, shared_down_weight, shared_router_weight)
    x, router_weight, w1, w2, *shared = autocast(x, router_weight, w1, w2, *given)
    check_tensor("x", x)
    check_shape("x", x, "T", "H")
    hidden = x.shape[1]
    check_tensor("norm_weight", norm_weight, beside=x)
    check_shape("norm_weight", norm_weight, hidden)
    check_like("router_weight", router_weight, x)
    check_shape("router_weight", router_weight, "E", hidden)
    experts = router_weight.shape[0]
    check_like("w2", w2, x)
    check_shape("w2", w2, experts, hidden, "I")
    check_like("w1", w1, x)
    check_shape("w1", w1, experts, 2 * w2.shape[2], hidden)
    check_int("top_k", top_k, 1, experts)
    check_flag("normalize", normalize)
    check_activation(activation)
    options = {"offset": checked_float("offset", offset), "normalize": normalize, "activation": activation}
    arguments = (x, norm_weight, checked_float("eps", eps, 0.0), router_weight, w1, w2, top_k)
    return _MOE_STEP(backend, arguments, options | _checked_shared(x, *shared))


def _checked_shared(x: Tensor, gate: Tensor, up: Tensor, down: Tensor, router: Tensor) -> dict[str, Tensor | None]:
    hidden = x.shape[1]
    if not (gate is None and up is None and down is None and router is None):
        check_like("shared_gate_weight", gate, x)
        check_shape("shared_gate_weight", gate, "S", hidden)
        check_like("shared_up_weight", up, x)
        check_shape("shared_up_weight", up, *gate.shape)
        check_like("shared_down_weight", down, x)
        check_shape("shared_down_weight", down, hidden, gate.shape[0])
    if router is not None:
        check_like("shared_router_weight", router, x)
        check_shape("shared_router_weight", router, 1, hidden)
    weights = {"shared_gate_weight": gate, "shared_up_weight": up, "shared_down_weight": down}
    return {**weights, "shared_router_weight": router}
