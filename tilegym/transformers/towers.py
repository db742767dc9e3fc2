"""Qwen's vision tower in the self-check: a narrow one in the twin, and its features of two small images."""

from typing import Any

import torch
from torch import Tensor, nn

from tilegym.transformers.family import Family

_WIDTH, _PATCH = 32, 2
_SIZES = {
    **{"depth": 2, "num_heads": 2, "intermediate_size": _WIDTH, "mlp_ratio": 1, "num_position_embeddings": 16},
    **{"patch_size": _PATCH, "fullatt_block_indexes": [1], "deepstack_visual_indexes": [0]},
}


def of(twin: Any, family: Family) -> list[nn.Module]:
    """Its tower, if it has such a one."""
    return [twin.model.visual] if family.has_packed_tower and hasattr(twin.model, "visual") else []


def shrink(vision: dict[str, Any], text_width: int) -> None:
    inner, outer = ("embed_dim", "hidden_size") if "embed_dim" in vision else ("hidden_size", "out_hidden_size")
    sizes = {**_SIZES, inner: _WIDTH, outer: text_width, "window_size": 2 * _PATCH * vision["spatial_merge_size"]}
    vision |= {name: size for name, size in sizes.items() if name in vision}


def with_features(logits: Tensor, twin: Any, family: Family) -> Tensor:
    """The logits and then the tower's features, in one row."""
    return torch.cat([logits.flatten(), *(_features(tower).flatten() for tower in of(twin, family))])


def _features(tower: Any) -> Tensor:
    config, merged = tower.config, tower.config.spatial_merge_size
    grids = torch.tensor([[1, 3 * merged, merged], [2, merged, 2 * merged]])
    shape = (int(grids.prod(1).sum()), config.in_channels * config.temporal_patch_size * _PATCH**2)
    pixels = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return tower(pixels, grid_thw=grids, return_dict=True).pooler_output
