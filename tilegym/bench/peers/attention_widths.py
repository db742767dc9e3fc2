"""The peers of attention on heads that flash attention does not take."""

from torch import Tensor
from torch.nn.attention import SDPBackend

from tilegym.bench.contest import Function
from tilegym.bench.peers.attention import sdpa
from tilegym.bench.peers.registry import Peers, peers_for
from tilegym.cases import Case, attention_widths


@peers_for(*(case.name for case in attention_widths.UNEQUAL))
def _of_unequal_heads(case: Case, backend: str) -> Peers:
    return {"cudnn": lambda: sdpa(SDPBackend.CUDNN_ATTENTION)}


@peers_for(attention_widths.WIDE.name)
def _of_wide_heads(case: Case, backend: str) -> Peers:
    return {"efficient": _memory_efficient}


def _memory_efficient() -> Function:
    """SDPA's only fused kernel for heads of over 256. It wants a KV head for each query head."""
    attend = sdpa(SDPBackend.EFFICIENT_ATTENTION)

    def on_repeated_heads(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend(q, *(x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v)))

    return on_repeated_heads
