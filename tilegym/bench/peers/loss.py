"""The peers of the cross entropy, alone and after a projection, of the log-probabilities and of the divergence."""

import importlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilegym.bench.contest import Function
from tilegym.bench.peers.registry import Peers, compiled, peers_for
from tilegym.cases import Case


@peers_for("fused_linear_cross_entropy")
def _of_linear_loss(case: Case, backend: str) -> Peers:
    return {"torch.compile": lambda: compiled(lambda x, weight, target: _loss(F.linear(x, weight), target))}


@peers_for("cross_entropy")
def _of_loss(case: Case, backend: str) -> Peers:
    """Liger's waits for the device, and so cannot be timed in a graph."""
    return {"pytorch": lambda: _loss, "torch.compile": lambda: compiled(_loss)}


def _loss(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), target)


@peers_for("fused_linear_log_probs")
def _of_log_probs(case: Case, backend: str) -> Peers:
    def log_probs(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return -F.cross_entropy(F.linear(x, weight).float(), target, reduction="none")

    def trls() -> Function:
        function = importlib.import_module("trl.kernels").ChunkedLogProbFunction
        chunk = importlib.import_module("trl.trainer.utils")._CHUNKED_LOGPROB_CHUNK_SIZE
        return lambda x, weight, target: function.apply(x, weight, None, target, 1.0, chunk, None, 1.0, ())[0]

    return {"torch.compile": lambda: compiled(log_probs), "trl": trls}


@peers_for("fused_linear_divergence")
def _of_divergence(case: Case, backend: str) -> Peers:
    def trls() -> Function:
        function = importlib.import_module("trl.kernels.chunked_divergence").ChunkedDivergenceFunction
        return lambda x, weight, *teacher: function.apply(x, weight, None, *teacher, None, 0.5)[0].mean()

    return {"liger": lambda: _LigersDivergence.apply, "trl": trls}


class _LigersDivergence(torch.autograd.Function):
    """Liger's fused JSD, less its one wait for the device, at which it finds that the loss's gradient is 1."""

    @staticmethod
    def forward(ctx: Any, *heads: Tensor) -> Tensor:
        forward = importlib.import_module("liger_kernel.ops.fused_linear_jsd").fused_linear_jsd_forward
        loss, *gradients = forward(*heads, None, 0.5, -100, False, 1.0)
        ctx.save_for_backward(*gradients)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.saved_tensors, None, None
