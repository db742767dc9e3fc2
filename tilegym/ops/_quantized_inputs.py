"""What a quantised product does to x first: an RMSNorm, and rounding to float8. Both are optional.

A single row takes them into the product's kernel, as with dense weights. More rows get a launch of their own.
"""

import math

from torch import Tensor

from tilegym._quantized import is_rounded_in_a_product
from tilegym.backend.dispatcher import built_in
from tilegym.backend.implementation import Options, needs_gradient
from tilegym.backend.op import get_op
from tilegym.ops._checks import check_has_features, check_int, check_shape, check_tensor, checked_float
from tilegym.ops._quantized_unpacking import dense_backend
from tilegym.ops._rms_norm import rms_norm

_ROUND_TO_FP8 = get_op("round_to_fp8")

INPUTS_SCHEMA = "Tensor? norm_weight, float eps, float offset, int? fp8_group"
AS_THEY_ARE: Options = {"norm_weight": None, "eps": 0.0, "offset": 0.0, "fp8_group": None}


@built_in(_ROUND_TO_FP8, f"Tensor x, {INPUTS_SCHEMA}", lambda x, *_, **__: x.new_empty(x.shape))
def round_to_fp8(
    x: Tensor,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    offset: float = 0.0,
    fp8_group: int = 128,
    backend: str | None = None,
) -> Tensor:
    """`values * scales` of `per_token_group_quant_fp8` or `rms_norm_quant_fp8`, in x's dtype. It is no public op."""
    options = {"norm_weight": norm_weight, "eps": eps, "offset": offset, "fp8_group": fp8_group}
    return _ROUND_TO_FP8(backend, (x,), options)


def checked_inputs(x: Tensor, norm_weight: Tensor | None, eps: float, offset: float, fp8_group: int | None) -> Options:
    check_tensor("x", x)
    check_has_features("x", x)
    if norm_weight is not None:
        check_tensor("norm_weight", norm_weight, beside=x)
        check_shape("norm_weight", norm_weight, x.shape[-1])
    elif checked_float("offset", offset) != 0:
        raise ValueError(f"offset: expected 0 without a norm_weight, got {offset}")
    if fp8_group is not None:
        check_int("fp8_group", fp8_group, 1)
    eps, offset = checked_float("eps", eps, 0.0), checked_float("offset", offset)
    return {"norm_weight": norm_weight, "eps": eps, "offset": offset, "fp8_group": fp8_group}


def prepared_unless_fused(x: Tensor, inputs: Options, backend: str | None) -> tuple[Tensor, Options]:
    """x, and what is left for the product to do to it. Gradients do not pass that."""
    group = inputs["fp8_group"]
    is_fused = math.prod(x.shape[:-1]) == 1 and (group is None or is_rounded_in_a_product(group, x.shape[-1]))
    if is_fused and not needs_gradient(x, inputs["norm_weight"]):
        return x, inputs
    return prepared(x, inputs, backend), AS_THEY_ARE


def prepared(x: Tensor, inputs: Options, backend: str | None) -> Tensor:
    gains, backend = inputs["norm_weight"], dense_backend(backend)
    if inputs["fp8_group"] is not None and not needs_gradient(x, gains):
        return round_to_fp8(x, **inputs, backend=backend)
    if gains is not None:
        x = rms_norm(x, None, gains, inputs["eps"], offset=inputs["offset"], backend=backend)
    if inputs["fp8_group"] is None:
        return x
    rounded = round_to_fp8(x.detach(), fp8_group=inputs["fp8_group"], backend=backend)
    return rounded + (x - x.detach())  # adds zero, through which the gradient goes straight to x
