"""The gated delta rule meets flash-linear-attention's."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from tilegym.bench.contest import Function
from tilegym.bench.peers.registry import Peers, peers_for
from tilegym.cases import Case
from tilegym.cases.delta_rule import DOCUMENTS


@peers_for("chunk_gated_delta_rule", "recurrent_gated_delta_rule")
def _of_delta_rule(case: Case, backend: str) -> Peers:
    return {"fla": functools.partial(_in_training if case.trained else _delta_rule, case)}


def documents_of(case: Case) -> dict[str, Tensor]:
    """A packed case's, as flash-linear-attention takes them. It keeps what it derives from these tensors."""
    if "seq_idx" not in case.keywords:
        return {}
    offsets = torch.tensor([0, *itertools.accumulate(DOCUMENTS)], device="cpu")
    return {"cu_seqlens": offsets.cuda(), "cu_seqlens_cpu": offsets}


def _in_training(case: Case) -> Function:
    """On Hopper its backward pass needs tilelang, or Triton 3.7.1."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    options = {**case.options, **documents_of(case)}

    def run(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *seq_idx: Tensor) -> Any:
        out, states = chunk_gated_delta_rule(q, k, v, g=g, beta=beta, **options)
        return out, states[-1:] if seq_idx else states  # it has one for each document

    return run


def _delta_rule(case: Case) -> Function:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

    rule = chunk_gated_delta_rule if case.op == "chunk_gated_delta_rule" else fused_recurrent_gated_delta_rule
    return lambda q, k, v, g, beta, state: rule(q, k, v, g=g, beta=beta, initial_state=state, **case.options)
