"""What runs in place of a layer of experts."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from tilegym import ops
from tilegym._originals import is_original_method, is_wholly_original, recompile_if_replaced
from tilegym.backend.tracing import run_while_tracing
from tilegym.transformers.layers import activation_name, activation_of, is_activation_watched

EXPERTS = "_tilegym_experts"  # on a swapped module: the implementation that it stands in for


def experts_forward(module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if kwargs or len(args) != 2 or not is_still_chosen(module) or obstacle(module) or is_activation_watched(module):
        return type(module).forward(module, hidden_states, *args, **kwargs)
    (ids, weights), (w1, w2, options) = args, expert_terms(module, getattr)
    return ops.fused_moe(hidden_states, w1, w2, weights, ids, **dict(options)).to(hidden_states.dtype)


def is_still_chosen(module: Any) -> bool:
    """Whether it was swapped, and no other implementation has been chosen since."""
    return EXPERTS in vars(module) and vars(module)[EXPERTS] == implementation_of(module)


def implementation_of(module: Any) -> str | None:
    name = module.config._experts_implementation
    return "grouped_mm" if name == "batched_mm" else name  # `generate` switches between the two by itself


def obstacle(module: Any) -> str | None:
    """Why the stock experts may compute something else than ours."""
    if activation_of(module) is None:
        return f"there is no kernel for {activation_name(module)}"
    if "_apply_gate" in vars(module) or not is_original_method(type(module), "_apply_gate"):
        return "other code has replaced its _apply_gate"
    name = module.config._experts_implementation
    recompile_if_replaced(ALL_EXPERTS_FUNCTIONS.get(name))
    return None if _is_registered_original(name) else f"its {name!r} experts come from other code"


def expert_terms(module: Any, read: Callable[[Any, str], Tensor]) -> tuple[Tensor, Tensor, tuple[tuple[str, Any], ...]]:
    """`fused_moe`'s w1, w2 and options."""
    w1, w2 = read(module, "gate_up_proj"), read(module, "down_proj")
    if not module.is_transposed:
        return w1, w2, (("activation", activation_of(module)),)
    biases = (("w1_bias", read(module, "gate_up_proj_bias")), ("w2_bias", read(module, "down_proj_bias")))
    gating = (("interleaved", True), ("limit", module.limit), ("alpha", module.alpha), ("up_offset", 1.0))  # gpt-oss's
    return w1.transpose(1, 2), w2.transpose(1, 2), (*biases, *gating)


@run_while_tracing
def _is_registered_original(name: str | None) -> bool:
    function = ALL_EXPERTS_FUNCTIONS.get(name)
    return function is None or is_wholly_original(function)
