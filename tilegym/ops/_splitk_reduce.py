"""Merging the results of attention over several runs of keys."""

import torch
from torch import Tensor

from tilegym.backend.dispatcher import built_in
from tilegym.backend.implementation import needs_gradient
from tilegym.backend.op import get_op
from tilegym.backend.tracing import is_traced
from tilegym.ops._checks import check_int, check_shape, check_tensor, check_writable
from tilegym.ops._out import shares_memory, written_to

_SPLITK_REDUCE = get_op("splitk_reduce")


@built_in(
    _SPLITK_REDUCE,
    "Tensor attn_splitk_out, Tensor lse_splitk_out, Tensor? attn_out, SymInt? S_kv",
    lambda parts, *_: parts.new_empty((*parts.shape[:2], parts.shape[3])),
)
def splitk_reduce(
    attn_splitk_out: Tensor,
    lse_splitk_out: Tensor,
    attn_out: Tensor | None = None,
    S_kv: int | None = None,
    *,
    backend: str | None = None,
) -> Tensor:
    """Merge attention's results over n runs of keys, as `mla_decoding` gives them, into that over all the keys.

    It has no backward kernel.

    Args:
        attn_splitk_out: the normalised results, `[B,H,n,D]`, in any float dtype.
        lse_splitk_out: their **base-2** LSEs, `[B,H,n]`. A run whose LSE is -inf adds nothing, even if it holds NaN.
        attn_out: `[B,H,D]`, in any float dtype. It gets the result, if it is given.
        S_kv: NVIDIA's number of keys, with no effect.

    Returns:
        `attn_out`, or else a new `[B,H,D]` in the runs' dtype.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape.

    Example:
        >>> ops.splitk_reduce(torch.tensor([[[[3.0], [6.0]]]]), torch.tensor([[[1.0, 0.0]]]))  # weights of 2 and 1
        tensor([[[4.]]])
    """
    parts, lse, out = attn_splitk_out, lse_splitk_out, attn_out
    check_tensor("attn_splitk_out", parts)
    check_shape("attn_splitk_out", parts, "B", "H", "n", "D")
    check_tensor("lse_splitk_out", lse, beside=parts)
    check_shape("lse_splitk_out", lse, *parts.shape[:3])
    if S_kv is not None:
        check_int("S_kv", S_kv, 0)
    if out is None:
        return _SPLITK_REDUCE(backend, (parts, lse, None, S_kv), {})

    check_tensor("attn_out", out, beside=parts)
    check_shape("attn_out", out, *parts.shape[:2], parts.shape[3])
    check_writable("attn_out", out)
    # An implementation writes only to memory that it does not read, and that neither autograd nor a tracer follows.
    is_followed = is_traced() or needs_gradient(parts, lse, out)
    if is_followed or shares_memory(out, parts) or shares_memory(out, lse):
        wide = parts.to(torch.promote_types(parts.dtype, out.dtype))
        return out.copy_(_SPLITK_REDUCE(backend, (wide, lse, None, S_kv), {}))
    return written_to(out, _SPLITK_REDUCE(backend, (parts, lse, out, S_kv), {}))
