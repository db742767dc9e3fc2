"""What stands in for the convolutions and the delta rule, inside the `forward` of a layer that has no attention.

transformers hands these functions all of a call's keywords. Only `seq_idx`, which marks packed documents, concerns
them; see `documents.py`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilegym import ops
from tilegym.transformers import adapters
from tilegym.transformers.forwards import StandIn
from tilegym.transformers.rebinding import Replacements, forward_on_our_globals


def mixer_with_our_recurrences(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("seq_idx") is None and kwargs.get("cu_seq_lens_q") is not None:
        from tilegym.transformers.documents import given_documents  # imports transformers

        x = args[0] if args else kwargs["hidden_states"]
        kwargs["seq_idx"] = given_documents(kwargs, x.shape[0], x.shape[1], x.device)
    own = StandIn(module, **adapted) if (adapted := adapters.stand_ins(module)) else module
    return forward_on_our_globals(type(module), "recurrence")(own, *args, **kwargs)


def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **call: Any
) -> Tensor:
    if call.get("dilation", 1) != 1:
        raise ValueError(f"dilation: expected 1, got {call['dilation']}")
    seq_idx = call.get("seq_idx")
    if seq_idx is not None:
        cached = x.shape[2] - seq_idx.shape[1]  # tokens from a cache come first, and are of document 0
        seq_idx = _for_each_row(F.pad(seq_idx, (cached, 0)) if cached else seq_idx, x)
    return ops.causal_conv1d(x, *_like(x, weight, bias), activation=activation, seq_idx=seq_idx)


def _convolve_on(
    x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    return ops.causal_conv1d_update(x, state, *_like(x, weight, bias), activation=activation)


def _delta_rule(
    op: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **call: Any,
) -> tuple[Tensor, Tensor | None]:
    options: dict[str, Any] = {"output_final_state": output_final_state}
    if op is ops.chunk_gated_delta_rule:
        if call.get("seq_idx") is not None:
            options["seq_idx"] = _for_each_row(call["seq_idx"][:, : g.shape[1]], g)
        if initial_state is not None and torch.is_grad_enabled():
            initial_state = initial_state.clone()  # the backward pass needs it, and the cache writes over its own
    options |= {"initial_state": initial_state, "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}
    return op(query, key, value, g, beta, **options)


def _for_each_row(seq_idx: Tensor, x: Tensor) -> Tensor:
    return seq_idx.to(x.device).expand(x.shape[0], -1)


def _like(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Under autocast, the weights are wider than x."""
    return weight.to(x.dtype), None if bias is None else bias.to(x.dtype)


CONVOLUTIONS: Replacements = {
    "causal_conv1d_fn": _convolve,
    "causal_conv1d_update": _convolve_on,
    "causal_conv1d_forward": None,
}
DELTA_RULES: Replacements = {
    "torch_chunk_gated_delta_rule": functools.partial(_delta_rule, ops.chunk_gated_delta_rule),
    "torch_recurrent_gated_delta_rule": functools.partial(_delta_rule, ops.recurrent_gated_delta_rule),
}
