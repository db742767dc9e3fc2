"""What stands in for the convolutions and the delta rule, inside the `forward` of a layer that has no attention.

transformers hands these functions all of a call's keywords. Only `seq_idx`, which marks packed documents, concerns
them; see `documents.py`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilegym import ops
from tilegym.backend.tracing import is_captured, is_traced
from tilegym.transformers.rebinding import Replacements, forward_on_our_globals


def mixer_with_our_recurrences(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("seq_idx") is None and kwargs.get("cu_seq_lens_q") is not None:
        from tilegym.transformers.documents import given_documents  # imports transformers

        x = args[0] if args else kwargs["hidden_states"]
        kwargs["seq_idx"] = given_documents(kwargs, x.shape[0], x.shape[1], x.device)
    return forward_on_our_globals(type(module), "recurrence")(module, *args, **kwargs)


def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **call: Any
) -> Tensor:
    if call.get("dilation", 1) != 1:
        raise ValueError(f"dilation: expected 1, got {call['dilation']}")
    weight, bias = _like(x, weight, bias)
    if call.get("seq_idx") is None:
        return ops.causal_conv1d(x, weight, bias, activation=activation)
    # The documents are moved apart, with as many zeros between them as the convolution looks back.
    (batch, channels, tokens), gap = x.shape, weight.shape[1] - 1
    starts = _starts(call["seq_idx"].to(x.device))
    places = torch.arange(tokens, device=x.device) + gap * F.pad(starts, (tokens - starts.shape[1], 0)).cumsum(1)
    room = tokens * (1 + gap) if is_traced() or is_captured(x) else int(places.max()) + 1
    places = places[:, None].expand(batch, channels, -1)
    spread = x.new_zeros((batch, channels, room)).scatter(2, places, x)
    return ops.causal_conv1d(spread, weight, bias, activation=activation).gather(2, places)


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
    if call.get("seq_idx") is not None and op is ops.chunk_gated_delta_rule:
        g = g.masked_fill(_starts(call["seq_idx"].to(g.device))[:, : g.shape[1], None], -math.inf)  # clears the state
    options = {"output_final_state": output_final_state, "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}
    return op(query, key, value, g, beta, initial_state=initial_state, **options)


def _starts(documents: Tensor) -> Tensor:
    return documents != F.pad(documents[:, :-1], (1, 0))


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
