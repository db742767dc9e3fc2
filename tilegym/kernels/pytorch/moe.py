import torch
import torch.nn.functional as F
from torch import Tensor

from tilegym._layout import SCALE_BLOCK, aligned
from tilegym.backend.tracing import is_captured
from tilegym.configs import describe_gpu
from tilegym.kernels.pytorch.activation import activate
from tilegym.kernels.pytorch.common import reference, shapes_must_be_static, widened
from tilegym.kernels.pytorch.quantize import per_token_group_quant_fp8


@reference
def fused_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: str,
    w1_bias: Tensor | None,
    w2_bias: Tensor | None,
    interleaved: bool,
    limit: float | None,
    alpha: float,
    up_offset: float,
    w1_scale: Tensor | None,
    w2_scale: Tensor | None,
) -> Tensor:
    (tokens, hidden), top_k, (experts, _, inner) = hidden_states.shape, topk_ids.shape[1], w2.shape
    dtype, rounded = hidden_states.dtype, _unchanged if w1_scale is None else _through_float8
    if w1_scale is not None and w2_scale is not None:
        w1, w2 = scaled(w1, w1_scale, SCALE_BLOCK, dtype), scaled(w2, w2_scale, SCALE_BLOCK, dtype)
    chosen = (topk_ids >= 0) & (topk_ids < experts)
    ids, order = torch.where(chosen, topk_ids, experts).flatten().sort(stable=True)

    rows = rounded(hidden_states).repeat_interleave(top_k, 0)[order]
    projected = project_sorted(rows, ids, w1, w1_bias)
    gate, up = (projected[:, ::2], projected[:, 1::2]) if interleaved else (projected[:, :inner], projected[:, inner:])
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    activated = activate(gate, activation) if alpha == 1 else gate * torch.sigmoid(alpha * gate)
    results = project_sorted(rounded(activated * (up + up_offset if up_offset else up)), ids, w2, w2_bias)

    results = torch.empty_like(results).index_copy(0, order, results).view(tokens, top_k, hidden)
    weights = torch.where(chosen, widened(topk_weights), 0)
    return (results * weights[:, :, None]).sum(1).to(dtype)


def project_sorted(rows: Tensor, ids: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """Each row through its expert's layer of `weights` `[E,N,K]`. `ids` ascend, and the id E gives zeros."""
    if _suits_grouped_mm(rows, weights):
        return _grouped(rows, ids, weights, bias)
    is_few = shapes_must_be_static(rows) and 0 < 3 * rows.shape[0] < weights.shape[0]  # a copy moves 3 times the bytes
    return (_gathered if is_few else _one_by_one)(rows, ids, weights, bias)


def scaled(values: Tensor, scales: Tensor, block_rows: int, dtype: torch.dtype) -> Tensor:
    """What float8 matrices stand for, given a scale for each block of `block_rows` by 128."""
    wide = torch.promote_types(dtype, torch.float32)
    factors = scales.to(wide).repeat_interleave(block_rows, -2).repeat_interleave(SCALE_BLOCK, -1)
    return (values.to(wide) * factors[..., : values.shape[-2], : values.shape[-1]]).to(dtype)


def _through_float8(x: Tensor) -> Tensor:
    """Gradients pass as if nothing were rounded."""
    rounded = scaled(*per_token_group_quant_fp8(x.detach(), SCALE_BLOCK), 1, x.dtype)
    return rounded + (x - x.detach()) if x.requires_grad else rounded


def _unchanged(x: Tensor) -> Tensor:
    return x


def _one_by_one(rows: Tensor, ids: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    results = rows.new_zeros((rows.shape[0], weights.shape[1]))
    # Picking an expert's rows waits for the device, which a graph cannot; there it computes all and keeps its own.
    picks = not shapes_must_be_static(rows)
    for expert, weight in enumerate(weights.unbind()):
        is_own, own_bias = ids == expert, None if bias is None else bias[expert]
        if picks:
            own = is_own.nonzero()[:, 0]
            results[own] = F.linear(rows[own], weight, own_bias)
        else:
            results = torch.where(is_own[:, None], F.linear(rows, weight, own_bias), results)
    return results


def _gathered(rows: Tensor, ids: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    """Each row on a copy of its expert's weights."""
    own = ids.clamp(max=weights.shape[0] - 1)
    results = (weights[own] @ rows[:, :, None]).squeeze(2)
    return torch.where((own == ids)[:, None], results if bias is None else results + bias[own], 0)


def _grouped(rows: Tensor, ids: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    experts = weights.shape[0]
    ends = torch.searchsorted(ids, torch.arange(experts, device=ids.device), right=True, out_int32=True)
    # grouped_mm leaves the rows after the last group unwritten, in its result and in its gradient.
    in_group = (ids < experts)[:, None]
    columns = aligned(weights).mT if weights.is_contiguous() else aligned(weights.mT)
    results = F.grouped_mm(torch.where(in_group, rows, 0).contiguous(), columns, offs=ends)
    return torch.where(in_group, results if bias is None else results + bias[ids.clamp(max=experts - 1)], 0)


def _suits_grouped_mm(rows: Tensor, weights: Tensor) -> bool:
    experts, width, depth = weights.shape
    sizes_suit = rows.numel() > 0 and weights.numel() > 0 and experts < 1024 and width % 8 == 0 and depth % 8 == 0
    is_dense = weights.is_contiguous() or weights.mT.is_contiguous()
    if not (rows.is_cuda and rows.dtype == torch.bfloat16 and sizes_suit and is_dense):
        return False
    # Only Hopper and sm_100 have a kernel for it. Elsewhere it reads the offsets on the host, which no graph can.
    return not is_captured(rows) or describe_gpu(rows.get_device()).arch // 10 in (9, 10)
