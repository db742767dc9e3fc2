"""A decoding step's attention, and how it splits the keys."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilegym.backend.launching import chained, state
from tilegym.backend.tracing import is_traced
from tilegym.kernels.registration import KernelBackend
from tilegym.kernels.shared.attention import FEW_QUERIES, MAX_HEAD_DIM
from tilegym.kernels.shared.operands import cdiv, uses_tf32

Arguments = tuple[Any, ...]

MAX_SPLITS = 64
UNSEEN_WRITE = "PyTorch is tracing, and would not see a kernel write the cache"


def count_splits(resident: int, blocks: int, key_tiles: int) -> int | None:
    """Into how many equal runs the keys are cut so that the GPU is full, or None if the blocks alone fill it.

    The length has no say in whether it is None, so that a growing cache stays on one compiled kernel.
    """
    most = min(resident // blocks, MAX_SPLITS)
    return None if most < 2 else cdiv(key_tiles, cdiv(key_tiles, most))


def allocate_parts(out: Tensor) -> tuple[Tensor, Tensor]:
    """For each run of keys: its result, and its peaks and totals. Their first axis is `B * MAX_SPLITS`."""
    parts = out.new_empty((out.shape[0] * MAX_SPLITS, *out.shape[1:]), dtype=torch.float32)
    return parts, parts.new_empty((*parts.shape[:2], 2, FEW_QUERIES))  # fixed strides, which a compile specialises on


def register_step(
    backend: KernelBackend, plan: Callable[..., Any], launch: Callable[..., None], merge_parts: Callable[..., None]
) -> None:
    """`plan` takes q, the caches, whether they are pages, and the window. It gives the tile and the most splits."""

    @backend.implements("attention_step", declines=_step_declines)
    def attention_step(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        positions: Tensor,
        cos: Tensor,
        sin: Tensor,
        *,
        starts: Tensor | None,
        q_norm_weight: Tensor | None,
        k_norm_weight: Tensor | None,
        eps: float,
        offset: float,
        scale: float | None,
        window: int | None,
        softcap: float | None,
        sinks: Tensor | None,
        block_table: Tensor | None,
        interleaved: bool,
        gate: Tensor | None,
        query_length: int,
    ) -> Tensor:
        (batch, heads, width), kv_heads = q.shape, k.shape[1]
        slots = k_cache.shape[2] * (1 if block_table is None else block_table.shape[1])
        result = q.new_empty(q.shape)
        if batch == 0:
            return result

        def attend(window: int) -> None:
            tile, most = plan(q, k_cache, v_cache, block_table is not None, window)
            blocks, most = batch * kv_heads * cdiv(heads // kv_heads, tile.rows), max(1, min(most, MAX_SPLITS))
            out = result[:, :, None]
            # By the most splits and not by this call's, so that a growing cache stays on one compiled kernel.
            ends = (None, *allocate_parts(out)) if most > 1 else (sinks, out, None)
            splits = min(most, cdiv(window, tile.keys))
            caches = (k_cache, v_cache, block_table, positions, starts)
            arrays = (q, k, v, *caches, cos, sin, q_norm_weight, k_norm_weight, *ends)
            numbers = (eps, offset, width**-0.5 if scale is None else scale, softcap, window, slots, splits)
            page = None if block_table is None else k_cache.shape[2]
            launch(blocks * splits, tile, arrays, numbers, (width, cos.shape[1], interleaved, page, uses_tf32(q)))
            if ends[2] is not None:
                merge_parts(*ends[1:], sinks, out, None, splits, most)

        # A sequence's new tokens have to see each other, so a short pass stores them first. In a chain the second could
        # read them too early. It writes the same bits again.
        with chained(state.is_chained and query_length == 1):
            if query_length > 1:
                attend(1)
            attend(min(window or slots, slots))
        return result if gate is None else result.mul_(gate.sigmoid())


def _step_declines(q: Tensor, *_: Any, **__: Any) -> str | None:
    if is_traced():
        return UNSEEN_WRITE
    return f"its head dim is at most {MAX_HEAD_DIM}, got {q.shape[2]}" if q.shape[2] > MAX_HEAD_DIM else None
