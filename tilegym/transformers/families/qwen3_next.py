"""Qwen3-Next: Qwen3.5 with experts, for text alone. A recurrent layer's projections are laid out head by head."""

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from tilegym.engine.mixers import Mixer, Rope
from tilegym.engine.mixers.delta_net import DeltaNet
from tilegym.transformers.families.qwen3_5_moe import Qwen3_5Moe
from tilegym.transformers.family import Family
from tilegym.weights.projection import Projection

if TYPE_CHECKING:
    from tilegym.transformers.generation.reader import Reader


class Qwen3Next(Qwen3_5Moe):
    name, prefix = "qwen3_next", "Qwen3Next"
    is_multimodal = has_packed_tower = False

    def head_for(self, model: nn.Module) -> tuple[type, Any]:
        return Family.head_for(self, model)

    def rope_tables(self, rotary: nn.Module, like: Tensor, positions: Tensor, *layer_type: str) -> Rope:
        return Family.rope_tables(self, rotary, like, positions)

    def read_inputs(self, read: "Reader", module: Any) -> tuple[Projection, None, None, Projection]:
        return read.projection(module.in_proj_qkvz), None, None, read.projection(module.in_proj_ba)

    def read_mixer(self, read: "Reader", layer: Any, index: int) -> Mixer:
        mixer = super().read_mixer(read, layer, index)
        if not isinstance(mixer, DeltaNet):
            return mixer
        module = layer.linear_attn
        heads, group = module.num_k_heads, module.num_v_heads // module.num_k_heads
        qkvz = (module.head_k_dim, module.head_k_dim, group * module.head_v_dim, group * module.head_v_dim)
        return mixer._replace(orders=(_order(heads, qkvz, read.device), _order(heads, (group, group), read.device)))


@functools.cache
def _order(heads: int, widths: tuple[int, ...], device: torch.device) -> Tensor:
    """Each head has a run of each of these widths. It is kept, as a graph reads it by address."""
    with torch.inference_mode(False):
        runs = torch.arange(heads * sum(widths), device=device).view(heads, -1).split(list(widths), 1)
        return torch.cat([run.flatten() for run in runs])


FAMILY = Qwen3Next()
