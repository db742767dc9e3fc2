"""DeepSeek's latent attention. A page holds each token's compressed latent and its one rotary key.

Decoding attends to the latents themselves. For a chunk it is less arithmetic to expand them to keys and values first.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tilegym import ops
from tilegym.backend.launching import chained
from tilegym.engine.memory import Store
from tilegym.engine.mixers import Step, joined
from tilegym.engine.pages import PAGE
from tilegym.engine.pool import Block
from tilegym.weights.dense import Dense
from tilegym.weights.norm import Norm
from tilegym.weights.projection import Projection, project_each


class Latent(NamedTuple):
    q: Projection
    q_up: tuple[Norm, Projection] | None  # if q is compressed too
    kv: Projection
    kv_norm: Norm
    kv_up: Projection
    out: Projection
    layer: int
    heads: int
    scale: float

    def stores(self, dtype: torch.dtype) -> list[Store]:
        return [Store((self.layer, "latent"), Block((PAGE, self.kv.weight.out_features), dtype), True)]

    def __call__(self, x: Tensor, norm: Norm | None, step: Step) -> Tensor:
        q, kv = project_each(x, norm, (self.q, self.kv))
        if self.q_up is not None:
            q = self.q_up[1](q, self.q_up[0])
        inputs = (q.view(q.shape[0], self.heads, -1), kv, *step.ropes[0])
        pages, decodes = step.memory.tensor((self.layer, "latent")), step.batch.decodes
        parts = [self._decode(step, pages, *(each[:decodes] for each in inputs))] if decodes else []
        if step.batch.has_chunks:
            parts.append(self._chunks(step, pages, *(each[decodes:] for each in inputs)))
        return joined(parts).flatten(1)

    def _decode(self, step: Step, pages: Tensor, q: Tensor, kv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        weights = (self.kv_norm.weight, self.kv_norm.eps, self.kv_up.weight.dequantize())

        def attend(table: Tensor, lengths: Tensor) -> Tensor:
            return ops.latent_attention_step(q, kv, pages, table, lengths, cos, sin, *weights, scale=self.scale)

        # In a chain, the kernel would read a weight that is still being unpacked, or a draft before it is stored.
        batch = step.batch
        with chained(isinstance(self.kv_up.weight, Dense) and batch.width == 1):
            if batch.width > 1:  # a draft's tokens have to see each other, so a short pass stores them first
                attend(*batch.own_pages)
            return attend(batch.pages[None].table, batch.lengths)

    def _chunks(self, step: Step, pages: Tensor, q: Tensor, kv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        indices, rotary = step.batch.pages[None], 2 * cos.shape[1]
        sizes = (kv.shape[1] - rotary, rotary)
        latents, shared_keys = kv[:, None].split(sizes, -1)
        q_heads, k_heads = (each.transpose(0, 1)[None] for each in (q[..., -rotary:], shared_keys))
        rotated = ops.rope(q_heads, k_heads, cos[None], sin[None], rotary_dim=rotary, interleaved=True)
        q[..., -rotary:], shared_keys = (each[0].transpose(0, 1) for each in rotated)
        latents = self.kv_norm(latents)
        latent_pages, key_pages = pages[:, :, None].split(sizes, -1)
        ops.write_kv_pages(latents, shared_keys, latent_pages, key_pages, indices.slots)
        if indices.context.shape[1]:
            latents, shared_keys = pages[tuple(indices.context)][:, None].split(sizes, -1)
        expanded, plain = self.kv_up(latents[:, 0]).view(len(latents), self.heads, -1), q.shape[2] - rotary
        k, v = torch.cat((expanded[..., :plain], shared_keys.expand(-1, self.heads, -1)), -1), expanded[..., plain:]
        starts = (indices.query_starts, indices.key_starts)
        return ops.attention_varlen(q, k, v, *starts, len(q), len(k), causal=True, scale=self.scale)
