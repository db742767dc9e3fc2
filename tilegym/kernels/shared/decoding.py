"""What split-KV attention and the router have in common across backends: their limits, and the runs' buffers."""

from typing import Any

import torch
from torch import Tensor

from tilegym.backend.tracing import is_traced
from tilegym.kernels.shared.attention import FEW_QUERIES

MAX_SPLITS = 64
MAX_STEP_HEAD_DIM = 256
MAX_EXPERTS = 256


def allocate_parts(out: Tensor) -> tuple[Tensor, Tensor]:
    """For each run of keys: its result, and its peaks and totals. Their first axis is `B * MAX_SPLITS`."""
    parts = out.new_empty((out.shape[0] * MAX_SPLITS, *out.shape[1:]), dtype=torch.float32)
    return parts, parts.new_empty((*parts.shape[:2], 2, FEW_QUERIES))  # fixed strides, which a compile specialises on


def step_declines(q: Tensor, *_: Any, **__: Any) -> str | None:
    if is_traced():
        return "PyTorch is tracing, and would not see a kernel write the cache"
    return f"its head dim is at most {MAX_STEP_HEAD_DIM}, got {q.shape[2]}" if q.shape[2] > MAX_STEP_HEAD_DIM else None


def router_declines(logits: Tensor, *_: Any, **__: Any) -> str | None:
    return f"it takes at most {MAX_EXPERTS} experts, got {logits.shape[1]}" if logits.shape[1] > MAX_EXPERTS else None
