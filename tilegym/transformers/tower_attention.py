"""The attention of Qwen's vision tower, as one call for all images or windows.

Its own `forward` runs, on the branch that it has for flash attention. The other branch waits for the device, and then
attends to each window in turn.
"""

from typing import Any

from torch import Tensor

from tilegym import ops
from tilegym._context_parallel import is_context_parallel
from tilegym.transformers import attention
from tilegym.transformers.rebinding import forward_on_our_globals, replace_globals


def attention_forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    needs_matrix = module.training and module.attention_dropout
    needs_matrix = needs_matrix or kwargs.get("output_attentions", module.config.output_attentions)
    if needs_matrix or is_context_parallel() or not attention.is_still_chosen(module) or attention.obstacle(module):
        return type(module).forward(module, *args, **kwargs)
    own = {name: value for name, value in kwargs.items() if name not in _OF_THE_TEXT}
    return forward_on_our_globals(type(module), "tower")(module, *args, **own)


# A padding-free collator's, which reach the tower along with the other keywords.
_OF_THE_TEXT = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


class _AttentionFunctions:
    """In place of transformers' registry."""

    def get_interface(self, *_: Any) -> Any:
        return _attention


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *, cu_seq_lens_q: Tensor, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    q, k, v = (heads[0].transpose(0, 1) for heads in (query, key, value))
    starts = cu_seq_lens_q.to(q.device)
    return ops.attention_varlen(q, k, v, starts, starts, q.shape[0], q.shape[0], scale=scaling), None


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """q and k are `[T,H,D]`."""
    q, k = ops.rope(q.transpose(0, 1)[None], k.transpose(0, 1)[None], cos[None], sin[None])
    return q[0].transpose(0, 1), k[0].transpose(0, 1)


replace_globals(
    "tower",
    {
        "ALL_ATTENTION_FUNCTIONS": _AttentionFunctions(),
        "apply_rotary_pos_emb_vision": _rope,
        "is_flash_attention_requested": lambda *_, **__: True,
        "get_max_seqlen": lambda *_, **__: None,  # which would wait for the device
    },
)
