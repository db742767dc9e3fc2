"""Linear attention with a decay, by chunks of tokens. Mamba2 and the gated delta rule are both this."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tilegym.kernels.pytorch.common import widened, without_autocast


def for_each_head(shared: Tensor, heads: int) -> Tensor:
    """`[B,T,G,D]`, where neighbouring heads share an entry, as a wide `[B,T,heads,D]`."""
    return widened(shared).repeat_interleave(heads // shared.shape[2], 2)


def scan_in_chunks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    state: Tensor,
    chunk_size: int,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """For each token `S = exp(log_decay) * S + outer(k, u)` and `o = q @ S`. Returns o and the last S.

    u is v, or with `beta` the delta rule's `beta * (v - k @ (exp(log_decay) * S))`. Tokens come as `[B,T,H,...]` and
    the state as `[B,H,K,V]`. All are wide, and only the matrix products run in `dtype`.
    """
    tokens = q.shape[1]
    size = max(min(chunk_size, tokens), 1)
    chunks = max(-(-tokens // size), 1)

    def in_chunks(x: Tensor) -> Tensor:
        """`[chunks,B,H,size,D]`. A token of zeros leaves the state as it is."""
        return F.pad(x, (0, 0, 0, 0, 0, chunks * size - tokens)).unflatten(1, (chunks, size)).permute(1, 0, 3, 2, 4)

    def product(left: Tensor, right: Tensor) -> Tensor:
        return (left.to(dtype) @ right.to(dtype)).to(state.dtype)

    with without_autocast(q):
        q, k, v, logs = map(in_chunks, (q, k, v, log_decay[..., None].to(state.dtype)))
        # From token j to token i. Each has a sum of its own: a difference of running sums would cancel.
        between = logs.expand(*logs.shape[:-1], size).tril(-1).cumsum(-2).exp().tril()
        from_start, to_end = logs.cumsum(-2).exp(), between[..., -1:, :].mT
        solvers: list[Tensor | None] = [None] * chunks
        if beta is not None:
            rates = in_chunks(beta[..., None].to(state.dtype))
            overlaps, diagonal = product(k, k.mT) * between * rates, rates[..., 0].diag_embed()
            solvers = list(torch.linalg.solve_triangular(overlaps, diagonal, upper=False, unitriangular=True).unbind())
        parts = (q * from_start, k * from_start, k * to_end, v, product(q, k.mT) * between, from_start[..., -1:, :])
        outs = []
        for solver, read, recall, write, u, mix, keep in zip(solvers, *(x.unbind() for x in parts), strict=True):
            if solver is not None:
                u = product(solver, u - product(recall, state))
            outs.append(product(read, state) + product(mix, u))
            state = keep * state + product(write.mT, u)
    return torch.cat([out.transpose(1, 2) for out in outs], 1)[:, :tokens], state
