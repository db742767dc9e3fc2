"""DeepSeek-V2: latent attention, RoPE by complex pairs, and experts in groups."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from tilegym.engine.feed_forward import Experts, Router
from tilegym.engine.mixers import Mixer, Rope
from tilegym.engine.mixers.latent import Latent
from tilegym.transformers import rope
from tilegym.transformers.family import Family
from tilegym.transformers.generation.obstacles import Obstacle
from tilegym.weights.dense import Dense
from tilegym.weights.projection import Projection

if TYPE_CHECKING:
    from tilegym.transformers.generation.reader import Reader


class DeepseekV2(Family):
    name, prefix = "deepseek_v2", "DeepseekV2"
    rotation = ("apply_rotary_emb", rope.by_complex_pairs)
    has_uniform_layers = False

    def rope_tables(self, rotary: nn.Module, like: Tensor, positions: Tensor, *layer_type: str) -> Rope:
        cos, sin = torch.view_as_real(rotary(like, positions[None])[0]).permute(2, 0, 1).contiguous()
        return cos, sin

    def read_mixer(self, read: "Reader", layer: Any, index: int) -> Mixer:
        return read_latent(read, layer.self_attn, index)

    def read_experts(self, read: "Reader", block: Any) -> Experts:
        gate = read.of_kind(block.gate, "TopkRouter")
        options = {"scale": gate.routed_scaling_factor}
        if gate.topk_method != "greedy":
            options |= {"groups": gate.num_group, "top_groups": gate.topk_group}
        logits = Projection(Dense(read.small_tensor(gate, "weight")))
        routed = read.experts(block.experts, Router(logits, gate.top_k, tuple(options.items()), is_fp32=True))
        return routed._replace(shared=self.read_mlp(read, block.shared_experts))


def read_latent(read: "Reader", module: Any, index: int) -> Latent:
    q_up = None
    read.check_attention(module, index)
    read.check_method(module, "expand_kv")
    if module.q_lora_rank is not None:
        q_up = read.norm(module.q_a_layernorm), read.projection(module.q_b_proj)
    q = read.projection(module.q_proj if q_up is None else module.q_a_proj)
    kv = (read.projection(module.kv_a_proj_with_mqa), read.norm(module.kv_a_layernorm))
    kv_up, out = read.unadapted_projection(module.kv_b_proj), read.projection(module.o_proj)
    if kv_up.bias is not None:
        raise Obstacle(f"{read.name(module.kv_b_proj)} has a bias", "use the stock layer")
    return Latent(q, q_up, *kv, kv_up, out, index, module.num_heads, module.scaling)


FAMILY = DeepseekV2()
