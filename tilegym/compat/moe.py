"""NVIDIA's spellings of the MoE building blocks, which write to the caller's tensors and return nothing."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tilegym import ops
from tilegym._layout import SCALE_BLOCK
from tilegym.backend.tracing import run_while_tracing
from tilegym.compat._spelling import spelling_of
from tilegym.logger import warn_once
from tilegym.ops._checks import (
    FLOAT8S,
    FLOATS,
    check_choice,
    check_int,
    check_shape,
    check_tensor,
    check_variants,
    check_writable,
)

# Our activation, and whether it is a gate.
_ACTIVATION_TYPES = {
    "swiglu": ("silu", True),
    "geglu": ("gelu", True),
    "reglu": ("relu", True),
    "silu": ("silu", False),
    "gelu": ("gelu", False),
    "relu": ("relu", False),
    "relu_sq": ("relu_squared", False),
}


@spelling_of("sorted_expert_matmul")
def invoke_fused_moe_kernel(
    A: Tensor,
    B: Tensor,
    C: Tensor,
    A_scale: Tensor | None,
    B_scale: Tensor | None,
    topk_weights: Tensor | None,
    topk_ids: Tensor,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_padded: Tensor,
    mul_routed_weight: bool,
    top_k: int,
    config: Mapping[str, Any],
    compute_type: torch.dtype,
    use_fp8_w8a8: bool,
    use_int8_w8a16: bool = False,
    block_shape: Sequence[int] | None = None,
    *,
    backend: str | None = None,
) -> None:
    """`sorted_expert_matmul` into C `[T,k,N]`. Of `config` only `TILE_SIZE_M`, the lists' block size, counts.

    Sums are fp32 and are rounded to C's dtype, whichever float `compute_type` names.
    """
    check_tensor("A", A, FLOATS | FLOAT8S)
    check_shape("A", A, "rows", "K")
    check_tensor("C", C, beside=A)
    check_shape("C", C, "T", "k", "N")
    check_writable("C", C)
    check_int("top_k", top_k, 1)
    if not isinstance(topk_ids, Tensor) or topk_ids.numel() != C.shape[0] * C.shape[1]:
        raise ValueError(f"topk_ids: expected a tensor with an id for each of C's {C.shape[0] * C.shape[1]} rows")
    if topk_ids.numel() % top_k or A.shape[0] * top_k < topk_ids.numel():
        raise ValueError(f"top_k: A's {A.shape[0]} rows, {top_k} times each, do not make C's {topk_ids.numel()}")
    if compute_type not in (torch.float16, torch.bfloat16, torch.float32, C.dtype):
        raise TypeError(f"compute_type: expected torch.float16, bfloat16 or float32, got {compute_type}")
    if (block_size := config.get("TILE_SIZE_M", config.get("BLOCK_SIZE_M"))) is None:
        raise ValueError("config: expected TILE_SIZE_M, the block size that the ids were aligned to")
    if use_int8_w8a16:
        raise NotImplementedError("use_int8_w8a16: there are no int8 experts; pass float or float8 weights")
    if mul_routed_weight:
        check_tensor("topk_weights", topk_weights, beside=A)
    if use_fp8_w8a8:
        A_scale, B_scale = _as_block_scales(A, B, A_scale, B_scale, block_shape)
    elif A_scale is not None or B_scale is not None:
        raise ValueError("use_fp8_w8a8: expected True, as A_scale or B_scale is given")
    rows, dense = topk_ids.numel() // top_k, C.contiguous()
    ops.sorted_expert_matmul(
        A[:rows],
        B,
        sorted_token_ids,
        expert_ids,
        num_tokens_post_padded,
        block_size,
        dense.flatten(0, 1),
        top_k=top_k,
        topk_weights=topk_weights.flatten() if mul_routed_weight and topk_weights is not None else None,
        x_scale=None if A_scale is None else A_scale[:rows],
        weight_scale=B_scale,
        backend=backend,
    )
    if dense is not C:
        C.copy_(dense)


def _as_block_scales(
    A: Tensor, B: Tensor, A_scale: Any, B_scale: Any, block_shape: Sequence[int] | None
) -> tuple[Tensor, Tensor]:
    """Without a block shape, A has one scale or one for each row, and B one for each expert."""
    check_tensor("A_scale", A_scale, beside=A)
    check_tensor("B_scale", B_scale, beside=A)
    if block_shape is not None:
        if list(block_shape) != [SCALE_BLOCK, SCALE_BLOCK]:
            raise NotImplementedError(f"block_shape: only None and [128, 128] are served, got {block_shape}")
        return A_scale, B_scale
    check_tensor("B", B, FLOATS | FLOAT8S, beside=A)
    check_shape("B", B, "E", "N", "K")
    if A_scale.numel() not in (1, A.shape[0]) or B_scale.numel() != B.shape[0]:
        raise ValueError("block_shape: expected one, as the scales are not one per tensor or row, and one per expert")
    down, across = ((size + SCALE_BLOCK - 1) // SCALE_BLOCK for size in B.shape[1:])
    return A_scale.reshape(-1, 1).expand(A.shape[0], across), B_scale.reshape(-1, 1, 1).expand(-1, down, across)


@spelling_of("expert_activation_backward")
def moe_actgrad_bwd(
    dout: Tensor,
    h: Tensor,
    w2: Tensor,
    dh: Tensor,
    ds: Tensor,
    b2: Tensor | None,
    db2: Tensor | None,
    a_prime: Tensor,
    topk_scores: Tensor,
    expert_frequency_offset: Tensor,
    x_gather_idx: Tensor,
    s_scatter_idx: Tensor,
    activation_type: str,
    max_tokens_per_expert: int | None = None,
    *,
    backend: str | None = None,
    **variant: Any,
) -> None:
    """`expert_activation_backward` into `dh` and `a_prime`. The weights' gradient is added to `ds`."""
    check_variants("moe_actgrad_bwd", variant)
    check_choice("activation_type", activation_type, tuple(_ACTIVATION_TYPES))
    if b2 is not None or db2 is not None:
        _warn_of_unused_bias()
    for name, value in (("dout", dout), ("dh", dh), ("ds", ds), ("a_prime", a_prime), ("topk_scores", topk_scores)):
        check_tensor(name, value, beside=dout)
    if ds.numel() != topk_scores.numel():
        raise ValueError(f"ds: expected {topk_scores.numel()} elements, as topk_scores has, got {ds.numel()}")
    check_writable("ds", ds)
    activation, gated = _ACTIVATION_TYPES[activation_type]
    arguments = (dout, h, w2, topk_scores.flatten(), expert_frequency_offset, x_gather_idx, s_scatter_idx, dh, a_prime)
    with torch.no_grad():
        _, sums, _ = ops.expert_activation_backward(*arguments, activation=activation, gated=gated, backend=backend)
        ds += sums.view(ds.shape)


@run_while_tracing
def _warn_of_unused_bias() -> None:
    warn_once("moe_actgrad_bwd does not use b2 and db2: ds has no part for the bias, and db2 is not written")
