import torch
import torch.nn.functional as F
from torch import Tensor

from tilegym.kernels.pytorch.activation import activate
from tilegym.kernels.pytorch.common import aligned, reference, widened


@reference
def fused_moe(
    hidden_states: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor, *, activation: str
) -> Tensor:
    (tokens, hidden), top_k = hidden_states.shape, topk_ids.shape[1]
    experts = w1.shape[0]
    chosen = (topk_ids >= 0) & (topk_ids < experts)
    ids = torch.where(chosen, topk_ids, experts).flatten()
    rows = hidden_states.repeat_interleave(top_k, 0)
    run_experts = _grouped if _suits_grouped_mm(rows, w1, w2) else _one_by_one
    results = run_experts(rows, ids, w1, w2, activation).view(tokens, top_k, hidden)
    weights = torch.where(chosen, widened(topk_weights), 0)
    return (results * weights[:, :, None]).sum(1).to(hidden_states.dtype)


@reference
def topk_router(logits: Tensor, top_k: int, *, normalize: bool) -> tuple[Tensor, Tensor]:
    ids = logits.argsort(dim=1, descending=True, stable=True)[:, :top_k].contiguous()
    weights = widened(logits).softmax(1).gather(1, ids)
    return (weights / weights.sum(1, keepdim=True) if normalize else weights).to(logits.dtype), ids


def _one_by_one(rows: Tensor, ids: Tensor, w1: Tensor, w2: Tensor, activation: str) -> Tensor:
    results = torch.zeros_like(rows)
    inner = w2.shape[2]
    # Picking an expert's rows waits for the device, which a graph cannot; there it computes all and keeps its own.
    picks = not _shapes_must_be_static(rows)
    for expert, (gate_up, down) in enumerate(zip(w1.unbind(), w2.unbind(), strict=True)):
        own = (ids == expert).nonzero()[:, 0] if picks else slice(None)
        projected = F.linear(rows[own], gate_up)
        out = F.linear(activate(projected[:, :inner], activation) * projected[:, inner:], down)
        if picks:
            results[own] = out
        else:
            results = torch.where((ids == expert)[:, None], out, results)
    return results


def _grouped(rows: Tensor, ids: Tensor, w1: Tensor, w2: Tensor, activation: str) -> Tensor:
    w1, w2 = aligned(w1), aligned(w2)
    ids, order = ids.sort(stable=True)
    ends = torch.searchsorted(ids, torch.arange(w1.shape[0], device=ids.device), right=True, out_int32=True)
    # grouped_mm leaves the rows after the last group unwritten, in its result and in its gradient.
    in_group = (ids < w1.shape[0])[:, None]
    gate, up = F.grouped_mm(torch.where(in_group, rows[order], 0), w1.mT, offs=ends).chunk(2, -1)
    out = torch.where(in_group, F.grouped_mm(activate(gate, activation) * up, w2.mT, offs=ends), 0)
    return torch.empty_like(out).index_copy(0, order, out)


def _suits_grouped_mm(rows: Tensor, w1: Tensor, w2: Tensor) -> bool:
    experts, hidden, inner = w2.shape
    sizes_suit = rows.numel() > 0 and w2.numel() > 0 and experts < 1024 and hidden % 8 == 0 and inner % 8 == 0
    return rows.is_cuda and rows.dtype == torch.bfloat16 and sizes_suit and w1.is_contiguous() and w2.is_contiguous()


def _shapes_must_be_static(x: Tensor) -> bool:
    return torch.compiler.is_compiling() or x.is_meta or (x.is_cuda and torch.cuda.is_current_stream_capturing())
