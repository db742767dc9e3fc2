"""Latent attention in the shapes of DeepSeek-V2-Lite."""

from typing import Any

import torch
from torch import Tensor

from tilegym.cases.case import Case, normal

HEADS, FEATURES, ROTARY, LATENT = 16, 128, 64, 512
_FLOPS_PER_SCORE = 2 * (2 * FEATURES + ROTARY)


def _inputs(batch: int, tokens: int, kv_heads: int) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """q, k and v; and qpe and kpe."""
    main = (normal(batch, heads, tokens, FEATURES) for heads in (HEADS, kv_heads, kv_heads))
    return tuple(main), tuple(normal(batch, heads, tokens, ROTARY) for heads in (HEADS, 1))


def _elements_per_token(kv_heads: int) -> int:
    return 2 * (HEADS + kv_heads) * FEATURES + (HEADS + 1) * ROTARY


def prefill(batch: int, tokens: int, causal: bool = True) -> Case:
    def make() -> tuple[Tensor, ...]:
        main, rotary = _inputs(batch, tokens, HEADS)
        return *main, *rotary

    scores = batch * HEADS * (tokens * (tokens + 1) // 2 if causal else tokens**2)
    elements, flops = batch * tokens * _elements_per_token(HEADS), scores * _FLOPS_PER_SCORE
    label = f"{'causal' if causal else 'full'}-b{batch}-s{tokens}"
    return Case("mla", label, make, elements, flops, {"is_causal": causal}, on_triton=False)


def sparse(tokens: int, top_k: int) -> Case:
    """The heads share one KV head. A query lists distinct keys, and later ones only if it has too few earlier ones."""

    def make() -> tuple[Tensor, ...]:
        main, rotary = _inputs(1, tokens, 1)
        indices = (torch.rand(tokens, tokens) + 1).tril().topk(top_k).indices.int()
        return *main, indices[None, :, None], *rotary

    scores = HEADS * sum(min(query + 1, top_k) for query in range(tokens))
    elements, flops = tokens * (_elements_per_token(1) + 2 * top_k), scores * _FLOPS_PER_SCORE
    return Case("sparse_mla", f"s{tokens}-top{top_k}", make, elements, flops, on_triton=False)


def decoding(batch: int, keys: int) -> Case:
    def make() -> tuple[Tensor, ...]:
        return tuple(normal(batch, rows, features) for rows in (HEADS, keys) for features in (LATENT, ROTARY))

    elements = batch * ((HEADS + keys) * (LATENT + ROTARY) + HEADS * (LATENT + 2))
    flops = 2 * batch * HEADS * keys * (2 * LATENT + ROTARY)
    return Case("mla_decoding", f"b{batch}-s{keys}", make, elements, flops, results=2, on_triton=False)


def step(batch: int, length: int, page: int = 16) -> Case:
    def make() -> tuple[Any, ...]:
        columns, angles = length // page, torch.randn(batch, ROTARY // 2)
        table, positions = torch.randperm(batch * columns).int().view(batch, columns), torch.full((batch,), length - 1)
        new = normal(batch, HEADS, FEATURES + ROTARY), normal(batch, LATENT + ROTARY)
        cache = normal(batch * columns, page, LATENT + ROTARY), table, positions
        weights = normal(LATENT), 1e-6, normal(2 * HEADS * FEATURES, LATENT, std=LATENT**-0.5)
        return *new, *cache, angles.cos(), angles.sin(), *weights

    per_row = (length + 1) * (LATENT + ROTARY) + HEADS * (2 * FEATURES + ROTARY)
    elements, options = batch * per_row + 2 * HEADS * FEATURES * LATENT, {"scale": (FEATURES + ROTARY) ** -0.5}
    return Case("latent_attention_step", f"b{batch}-s{length}", make, elements, options=options, on_triton=False)


CASES = (
    prefill(4, 4096),
    prefill(1, 16384),
    prefill(4, 4096).in_training(0, 1, 2, 3, 4, traffic=3, is_checked_by_row=True),
    prefill(4, 4096, causal=False),
    sparse(4096, 512),
    sparse(4096, 512).in_training(0, 1, 2, 4, 5, traffic=3),
    decoding(1, 8192),
    decoding(32, 8192),
    decoding(128, 2048),
    step(1, 256),
    step(64, 4096),
)
