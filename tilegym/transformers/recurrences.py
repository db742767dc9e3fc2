"""What stands in for the convolutions and the delta rule, inside the `forward` of a layer that has no attention.

transformers hands these functions all of a call's keywords. Only those that mark packed documents concern them.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tilegym import ops
from tilegym.transformers.rebinding import Globals, forward_on_our_globals


def mixer_with_our_recurrences(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return forward_on_our_globals(type(module))(module, *args, **kwargs)


def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **call: Any
) -> Tensor:
    if call.get("dilation", 1) != 1:
        raise ValueError(f"dilation: expected 1, got {call['dilation']}")
    weight, bias = _like(x, weight, bias)
    lengths = _document_lengths(x.shape[0], x.shape[2], call)
    if lengths is None:
        return ops.causal_conv1d(x, weight, bias, activation=activation)
    return torch.cat([ops.causal_conv1d(part, weight, bias, activation=activation) for part in x.split(lengths, 2)], 2)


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
    inputs = (query, key, value, g, beta)
    options = {"output_final_state": output_final_state, "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}
    lengths = _document_lengths(query.shape[0], query.shape[1], call)
    if lengths is None:
        return op(*inputs, initial_state=initial_state, **options)
    documents = zip(*(x.split(lengths, 1) for x in inputs), strict=True)
    results = [op(*each, initial_state=None if n else initial_state, **options) for n, each in enumerate(documents)]
    return torch.cat([out for out, _ in results], 1), results[-1][1]


def _document_lengths(batch: int, tokens: int, call: dict[str, Any]) -> list[int] | None:
    """From what a padding-free collator sends along. Tokens that a cache has put in front go with the first."""
    offsets = next((call[name] for name in ("cu_seqlens", "cu_seq_lens_q") if call.get(name) is not None), None)
    if offsets is None and call.get("seq_idx") is None:
        return None
    if batch != 1:
        raise ValueError("cu_seq_lens_q, seq_idx: expected packed documents to come as one row")
    counts = call["seq_idx"].unique_consecutive(return_counts=True)[1] if offsets is None else offsets.diff()
    _, *later = counts.tolist()
    return [tokens - sum(later), *later]


def _like(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Under autocast, the weights are wider than x."""
    return weight.to(x.dtype), None if bias is None else bias.to(x.dtype)


CONVOLUTIONS: Globals = {
    "causal_conv1d_fn": _convolve,
    "causal_conv1d_update": _convolve_on,
    "causal_conv1d_forward": None,
}
DELTA_RULES: Globals = {
    "torch_chunk_gated_delta_rule": functools.partial(_delta_rule, ops.chunk_gated_delta_rule),
    "torch_recurrent_gated_delta_rule": functools.partial(_delta_rule, ops.recurrent_gated_delta_rule),
}
