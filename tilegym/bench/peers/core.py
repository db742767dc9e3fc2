"""The peers of the ops that make up a dense or MoE decoder."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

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


@peers_for("softmax", "rms_norm", "add_rms_norm", "rope", "gated_activation")
def _of_row_op(case: Case, backend: str) -> Peers:
    eager = _ROW_OPS[case.op]
    return {"pytorch": lambda: eager, "torch.compile": lambda: compiled(eager), "liger": lambda: _liger(case.op)}


@peers_for("attention")
def _of_attention(case: Case, backend: str) -> Peers:
    if "softcap" in case.options:
        return {"flex": lambda: _flex(case.options["window"], case.options["softcap"])}
    if backend == "triton" and case.label.startswith("causal"):  # what else needs no cuDNN
        return {"flex": _flex}
    return {name: functools.partial(_sdpa, kernel) for name, kernel in _SDPA_KERNELS.items()}


@peers_for("fused_moe")
def _of_experts(case: Case, backend: str) -> Peers:
    return {"grouped_mm": lambda: _sorted_moe}


@peers_for("matmul", "linear", "gated_linear")
def _of_product(case: Case, backend: str) -> Peers:
    if "residual" in case.keywords:
        return {"cublas": lambda: lambda x, weight, residual: torch.addmm(residual, x, weight.T)}
    return {"cublas": lambda: _PRODUCTS[case.op]}


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return F.rms_norm(total, weight.shape, weight, eps), total


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    half = q.shape[3] // 2
    return tuple(x * cos[:, None] + torch.cat((-x[..., half:], x[..., :half]), -1) * sin[:, None] for x in (q, k))


def _loss(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), target)


_ROW_OPS: dict[str, Function] = {
    "softmax": lambda x: x.softmax(-1),
    "rms_norm": lambda x, shape, weight, eps: F.rms_norm(x, shape, weight, eps),
    "add_rms_norm": _add_rms_norm,
    "rope": _rope,
    "gated_activation": lambda gate, up: F.silu(gate) * up,
}
_PRODUCTS: dict[str, Function] = {
    "matmul": torch.matmul,
    "linear": F.linear,
    "gated_linear": lambda x, gate, up: F.silu(F.linear(x, gate)) * F.linear(x, up),
}
_SDPA_KERNELS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


def _liger(op: str) -> Function:
    from liger_kernel.transformers import functional as liger

    functions: dict[str, Function] = {
        "softmax": liger.liger_softmax,
        "rms_norm": lambda x, _, weight, eps: liger.liger_rms_norm(x, weight, eps),
        "add_rms_norm": liger.liger_fused_add_rms_norm,
        "rope": liger.liger_rope,
        "gated_activation": liger.liger_swiglu,
    }
    return functions[op]


def _sdpa(kernel: SDPBackend) -> Function:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(kernel):
            return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)

    return attend


def causal_block_masks(window: int | None) -> Function:
    """A function from a length and a device to flex_attention's mask, which is built once."""

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return key <= query if window is None else (key <= query) & (query - key < window)

    return functools.cache(lambda n, device: flex_attention.create_block_mask(sees, None, None, n, n, device))


def _flex(window: int | None = None, softcap: float | None = None) -> Function:
    capped = None if softcap is None else lambda score, *_: softcap * torch.tanh(score / softcap)
    block_mask = causal_block_masks(window)
    attend = compiled(flex_attention.flex_attention)
    return lambda q, k, v: attend(q, k, v, capped, block_mask(q.shape[2], q.device), enable_gqa=True)


def _sorted_moe(x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    experts, order = ids.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(w1.shape[0], device=x.device), right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // ids.shape[1]], w1.mT, offs=ends).chunk(2, -1)
    results = torch._grouped_mm(F.silu(gate) * up, w2.mT, offs=ends)
    unsort = torch.empty_like(order).scatter_(0, order, torch.arange(order.numel(), device=x.device))
    return (results[unsort].view(*ids.shape, -1) * weights[:, :, None]).sum(1)
