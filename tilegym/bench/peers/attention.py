"""The peers of attention."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

from tilegym.bench.contest import Function
from tilegym.bench.peers.registry import Peers, compiled, peers_for
from tilegym.cases import Case

_SDPA_KERNELS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


@peers_for("attention")
def _of_attention(case: Case, backend: str) -> Peers:
    if "softcap" in case.options:
        return {"flex": lambda: _flex(case.options["window"], case.options["softcap"])}
    if backend == "triton" and case.label.startswith("causal"):  # what else needs no cuDNN
        return {"flex": _flex}
    return {name: functools.partial(sdpa, kernel) for name, kernel in _SDPA_KERNELS.items()}


def sdpa(kernel: SDPBackend) -> Function:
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
