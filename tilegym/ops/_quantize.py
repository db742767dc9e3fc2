"""Narrow floats with a scale for each small group of them."""

from torch import Tensor

from tilegym._layout import empty_fp8_groups
from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.ops._checks import check_has_features, check_int, check_tensor

_PER_TOKEN_GROUP_QUANT_FP8 = get_op("per_token_group_quant_fp8")


@built_in(_PER_TOKEN_GROUP_QUANT_FP8, "Tensor x, int group_size", empty_fp8_groups)
def per_token_group_quant_fp8(x: Tensor, group_size: int = 128, *, backend: str | None = None) -> tuple[Tensor, Tensor]:
    """`x` `[...,K]` as float8_e4m3fn, and the fp32 scale `[...,ceil(K/group_size)]` that restores each group."""
    check_tensor("x", x)
    check_has_features("x", x)
    check_int("group_size", group_size, 1)
    return _PER_TOKEN_GROUP_QUANT_FP8(backend, (x, group_size), {})
