"""NVIDIA's attention adapters: other argument orders, and functions for transformers' `ALL_ATTENTION_FUNCTIONS`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilegym import ops
from tilegym.compat._spelling import spelling_of
from tilegym.compat.attention import attention_sink, check_operand, fmha, hiding, refuse_dropout
from tilegym.ops._checks import FLOATS, MASKS, check_shape, check_tensor, check_variants

AttentionFunction = Callable[..., tuple[Tensor, None]]


@spelling_of("fmha")
def fmha_interface(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_causal: bool = True,
    scaling: float | None = None,
    backend: str | None = None,
    has_backward: bool = False,
    kernel_configs: dict[str, Any] | None = None,
) -> Tensor:
    """`fmha`, with `is_causal` before `scaling`. The last two have no effect."""
    return fmha(q, k, v, scaling=scaling, is_causal=is_causal, backend=backend)


@spelling_of("attention_sink")
def attention_sink_interface(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    start_q: int | Tensor | None = None,
    backend: str | None = None,
    **variant: Any,
) -> Tensor:
    """`attention_sink` on `[B,H,S,D]`, with a scale of `D ** -0.5` by default. The result is `[B,Sq,H*D]`."""
    check_variants("attention_sink_interface", variant)
    for name, operand in (("q", q), ("k", k), ("v", v)):
        check_operand(name, operand, "B", "H", "S", "D")
    if k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        raise ValueError(f"k: expected a number of heads that divides q's {q.shape[1]}, got {k.shape[1]}")
    query, key, value = q.transpose(1, 2).unflatten(2, (k.shape[1], -1)), k.transpose(1, 2), v.transpose(1, 2)
    scale, start = q.shape[3] ** -0.5 if scaling is None else scaling, 0 if start_q is None else start_q
    return attention_sink(query, key, value, sinks, scale, sliding_window, start, backend=backend)


@spelling_of("attention")
def get_fmha_interface(backend: str | None = None, kernel_configs: dict[str, Any] | None = None) -> AttentionFunction:
    """An attention function for transformers. Its result is `[B,Sq,H,D]`, but for one query `[B,H,1,D]`."""

    def attention(
        module: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attention_mask: Tensor | None,
        dropout: float = 0.0,
        scaling: float | None = None,
        is_causal: bool | None = None,
        has_backward: bool | None = None,
        **extras: Any,
    ) -> tuple[Tensor, None]:
        out = _attend(module, q, k, v, attention_mask, dropout, scaling, backend, is_causal=is_causal, **extras)
        return out.transpose(1, 2) if q.shape[2] == 1 else out, None

    return attention


@spelling_of("attention")
def get_fmha_gemma3_interface(
    backend: str | None = None, kernel_configs: dict[str, Any] | None = None
) -> AttentionFunction:
    """An attention function for Gemma, which finds the soft cap on its module or config. Its result is `[B,Sq,H,D]`."""

    def attention(
        module: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attention_mask: Tensor | None,
        dropout: float = 0.0,
        scaling: float | None = None,
        sliding_window: int | None = None,
        softcap: float | None = None,
        **extras: Any,
    ) -> tuple[Tensor, None]:
        for holder in (module, getattr(module, "config", None)):
            softcap = getattr(holder, "attn_logit_softcapping", None) if softcap is None else softcap
        extras |= {"sliding_window": sliding_window, "softcap": softcap, "starts_together": True}
        return _attend(module, q, k, v, attention_mask, dropout, scaling, backend, **extras), None

    return attention


@spelling_of("attention")
def get_attention_sink_interface(backend: str | None = None) -> AttentionFunction:
    """An attention function for gpt-oss, with `module.sinks`. It gives `[B,Sq,H,D]`, but for one query `[B,1,H*D]`."""

    def attention(
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        scaling: float | None,
        dropout: float = 0.0,
        **extras: Any,
    ) -> tuple[Tensor, None]:
        extras["s_aux"] = module.sinks
        out = _attend(module, query, key, value, attention_mask, dropout, scaling, backend, **extras)
        return out.flatten(2) if query.shape[2] == 1 else out, None

    return attention


def _attend(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    scaling: float | None,
    backend: str | None,
    /,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    start_q: int | Tensor | None = None,
    starts_together: bool = False,
    **_: Any,
) -> Tensor:
    """`[B,Sq,H,D]`, with each of transformers' keywords that bears on attention. It passes many that do not."""
    refuse_dropout(dropout)
    check_operand("q", q, "B", "H", "Sq", "D")
    check_operand("k", k, "B", "Hkv", "Sk", "D")
    options = _mask_options(mask, position_bias, q, k.shape[2])
    if mask is not None and mask.ndim == 4 and mask.shape[2] == q.shape[2] and start_q is None:
        options["causal"] = bool(is_causal)  # such a mask holds causality, less where an image's tokens see each other
        if q.shape[2] != k.shape[2]:
            sliding_window = None  # and the window: only the mask knows where in a cache the queries sit
    else:
        if cu_seq_lens_k is not None and cu_seq_lens_k.numel() > 2:
            raise NotImplementedError("cu_seq_lens_k: packed documents need a 4D attention_mask, or `tilegym.patch`")
        options["causal"] = getattr(module, "is_causal", True) if is_causal is None else is_causal
        # transformers leaves out SDPA's mask on an empty static cache, and other functions' masks on any cache.
        registered_as = getattr(getattr(module, "config", None), "_attn_implementation", None)
        if start_q is None and q.shape[2] > 1 and (registered_as == "sdpa" if registered_as else starts_together):
            start_q = 0
    options |= {"scale": scaling, "window": sliding_window or None, "softcap": softcap, "sinks": s_aux}
    return ops.attention(q, k, v, q_offset=start_q, backend=backend, **options).transpose(1, 2).contiguous()


def _mask_options(mask: Tensor | None, bias: Tensor | None, q: Tensor, keys: int) -> dict[str, Any]:
    if mask is None:
        return {"bias": bias}
    if isinstance(mask, Tensor) and mask.ndim == 2:
        check_tensor("attention_mask", mask, MASKS, beside=q)
        check_shape("attention_mask", mask, q.shape[0], keys)
        return {"bias": bias, "key_mask": mask}
    check_tensor("attention_mask", mask, FLOATS | {torch.bool}, beside=q)
    check_shape("attention_mask", mask, "B or 1", "H or 1", "Sq or 1", keys)
    if mask.dtype == torch.bool:
        return {"bias": hiding(~mask, bias)}
    return {"bias": mask if bias is None else mask + bias}
