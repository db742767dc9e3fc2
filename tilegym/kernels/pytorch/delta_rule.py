import math

import torch
from torch import Tensor

from tilegym.kernels.pytorch.causal_conv import document_starts
from tilegym.kernels.pytorch.chunk_scan import for_each_head, scan_in_chunks
from tilegym.kernels.pytorch.common import reference, widened, without_autocast
from tilegym.kernels.shared.constants import L2_NORM_EPS


@reference
def recurrent_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    output_final_state: bool,
    normalizes: bool,
) -> tuple[Tensor, Tensor]:
    queries, keys, values, state = _prepared(query, key, value, initial_state, normalizes)
    decays, rates = g.to(state.dtype).exp()[..., None, None], beta.to(state.dtype)[..., None, None]
    parts = (queries[..., None], keys[..., None], values[..., None, :], decays, rates)
    outs = [values[:, :0]]
    with without_autocast(query):
        for q, k, v, decay, rate in zip(*(x.unbind(1) for x in parts), strict=True):
            state = state * decay
            state = state + k * (rate * (v - (k * state).sum(2, keepdim=True)))
            outs.append((q * state).sum(2)[:, None])
    return torch.cat(outs, 1).to(value.dtype).contiguous(), state.contiguous()


@reference
def chunk_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int,
    initial_state: Tensor | None,
    output_final_state: bool,
    normalizes: bool,
    *,
    seq_idx: Tensor | None,
) -> tuple[Tensor, Tensor]:
    if seq_idx is not None:
        g = g.masked_fill(document_starts(seq_idx)[..., None], -math.inf)  # clears the state
    q, k, v, state = _prepared(query, key, value, initial_state, normalizes)
    out, state = scan_in_chunks(q, k, v, g, beta, state, chunk_size, value.dtype)
    return out.to(value.dtype).contiguous(), state.contiguous()


def _prepared(
    query: Tensor, key: Tensor, value: Tensor, initial_state: Tensor | None, normalizes: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """q, k, v and a state of its own: all wide, and one of each for every value head."""
    (batch, _, heads, width), features = value.shape, key.shape[3]
    q, k, v = for_each_head(query, heads), for_each_head(key, heads), widened(value)
    if normalizes:
        q, k = (x * torch.rsqrt((x * x).sum(3, keepdim=True) + L2_NORM_EPS) for x in (q, k))
    shape = (batch, heads, features, width)
    return q * features**-0.5, k, v, v.new_zeros(shape) if initial_state is None else initial_state.to(v, copy=True)
