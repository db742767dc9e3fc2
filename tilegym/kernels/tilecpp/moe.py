"""The launcher of `moe.cu`."""

from typing import Any

import torch
from torch import Tensor

from tilegym._layout import EXPERT_TILE, expert_rows
from tilegym.backend.op import get_op
from tilegym.configs.cutile import GemmTile
from tilegym.configs.cutile import moe as configs
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared import moe as shared
from tilegym.kernels.shared.operands import cdiv
from tilegym.kernels.tilecpp.launch import get_kernel, untuned
from tilegym.kernels.tilecpp.moe_routing import Routing
from tilegym.kernels.tilecpp.operands import dtype_problem, for_tma, size_problem, strided
from tilegym.kernels.tilecpp.registration import BACKEND

_FUSED_MOE = get_op("fused_moe")


def _declines(x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, **options: Any) -> str | None:
    if name := _FUSED_MOE.option_beyond((), options):
        return f"its experts are plain ones with SiLU, and take no `{name}`"
    if any(each.element_size() != 2 for each in (x, w1, w2)):
        return "it takes bf16 and fp16 only"
    if w2.shape[1] % 8 or w2.shape[2] % 8:
        return "it takes hidden and inner sizes in steps of 8"
    if ids.dtype not in (torch.int32, torch.int64):
        return "it takes ids in int32 and int64 only"
    rows = ids.numel() + (w2.shape[0] + 16) * EXPERT_TILE  # bounds `expert_rows`, which torch 2.11 cannot trace here
    return dtype_problem(weights) or size_problem(w1.numel(), rows * w2.shape[1], rows * w2.shape[2])


@BACKEND.implements("fused_moe", declines=_declines, experimental=True)
def fused_moe(
    hidden_states: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor, **options: Any
) -> Tensor:
    if topk_ids.numel() == 0 or w2.numel() == 0:
        return hidden_states.new_zeros(hidden_states.shape)
    count, assignments = w2.shape[0], topk_ids.numel()
    tiles = untuned(configs.moe)(gpu_of(hidden_states), assignments // count, 2, True)
    routing = Routing(topk_ids, count, expert_rows(assignments, count, tiles[0].m), tiles[0].m)
    experts = shared.as_experts(for_tma(w1), for_tma(w2), **options)
    return shared.run_routed(_multiply, routing, tiles, hidden_states, experts, topk_weights)


def _multiply(routing: Routing, tile: GemmTile, rows: Tensor, layer: shared.Projection, out: Tensor, *_: Any) -> None:
    (experts, parts, n, k), m = layer.weights.shape, rows.shape[0]
    sizes = {"TILE_M": tile.m, "TILE_N": tile.n, "TILE_K": tile.k}
    kernel = get_kernel("moe.cu", "moe_gemm", tile, ELEMENT=rows.dtype, UNIT=8, GATED=parts == 2, **sizes)
    blocks = min(m // tile.m * cdiv(n, tile.n), tile.resident_blocks(gpu_of(rows)))
    kernel(blocks, rows, *strided(layer.weights), routing.used_tiles, routing.tile_experts, out, experts, m, n, k)
