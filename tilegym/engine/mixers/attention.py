"""Attention over pages of keys and values.

Decoding tokens take one fused op, which reads the pages where they lie. Chunks have so much arithmetic per key that
copying their keys together first costs little, and the ordinary packed kernel then serves.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilegym import ops
from tilegym.engine.memory import Store
from tilegym.engine.mixers import Step, joined
from tilegym.engine.pages import PAGE
from tilegym.engine.pool import Block
from tilegym.weights.norm import Norm
from tilegym.weights.projection import Projection, project_each


class EarlyRope(NamedTuple):
    """A rotation before the heads' norms. The fused op lacks it, so it is a launch of its own."""

    table: int

    def __call__(self, q: Tensor, k: Tensor, step: Step) -> list[Tensor]:
        cos, sin = step.ropes[self.table]
        q, k = q.transpose(0, 1)[None], k.transpose(0, 1)[None]
        rotated = ops.rope(q, k, cos[None], sin[None], rotary_dim=cos.shape[1])
        return [x[0].transpose(0, 1) for x in rotated]


class Attention(NamedTuple):
    q: Projection
    k: Projection | None  # None if it attends to the keys and values of an earlier `layer`
    v: Projection | None  # alone None if it is k
    out: Projection
    layer: int
    head_dim: int
    scale: float
    window: int | None
    rope: int = 0  # which of the step's tables
    interleaved: bool = False  # neighbouring features rotate together
    head_norms: tuple[Norm, Norm] | None = None  # of q and of k
    projection_norms: tuple[Norm, Norm] | None = None  # the same, across the heads
    value_eps: float | None = None  # of a norm of each head of v, with no weight
    clip: float | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    is_gated: bool = False  # each head of q is followed by a gate for its result
    lends: bool = False  # its keys and values to later layers
    early_rope: EarlyRope | None = None
    query_scales: int | None = None  # which of the step's tables holds a factor for each token's q

    def stores(self, dtype: torch.dtype) -> list[Store]:
        if self.k is None:
            return []
        block = Block((2, PAGE, self.k.weight.out_features // self.head_dim, self.head_dim), dtype)
        return [Store((self.layer, "kv"), block, True, self.window)]

    def __call__(self, x: Tensor, norm: Norm | None, step: Step) -> Tensor:
        q, *new = self._project(x, norm)
        q, gate = q.chunk(2, -1) if self.is_gated else (q, None)
        if self.early_rope is not None:
            q, new[0] = self.early_rope(q, new[0], step)
        if self.query_scales is not None:
            q = q * step.ropes[self.query_scales][0][:, None]
        if self.lends:
            step.lent[self.layer] = new
        k, v = new or step.lent[self.layer]  # a borrower stores the lender's tokens once more
        pages, decodes = step.memory.tensor((self.layer, "kv")).unbind(1), step.batch.decodes
        inputs = (q, k, v, *step.ropes[self.rope])
        if not step.batch.has_chunks:
            return self._decode(step, pages, *inputs, gate=gate).flatten(1)
        parts = [self._decode(step, pages, *(each[:decodes] for each in inputs))] if decodes else []
        heads = joined([*parts, self._chunks(step, pages, *(each[decodes:] for each in inputs))])
        return (heads if gate is None else heads * gate.sigmoid()).flatten(1)

    def _project(self, x: Tensor, norm: Norm | None) -> list[Tensor]:
        """The heads of q, and of k and v unless they are another layer's."""
        rows = project_each(x, norm, [part for part in (self.q, self.k, self.v) if part is not None])
        if len(rows) == 2:
            rows.append(rows[1])
        if self.projection_norms is not None:
            rows[:2] = (own(row) for own, row in zip(self.projection_norms, rows[:2], strict=True))
        if self.clip is not None:
            rows = [row.clamp(-self.clip, self.clip) for row in rows]
        widths = (self.head_dim * (1 + self.is_gated), self.head_dim, self.head_dim)
        heads = [row.view(row.shape[0], -1, width) for row, width in zip(rows, widths, strict=False)]
        if self.value_eps is not None:
            heads[2] = ops.rms_norm(heads[2], None, None, self.value_eps)
        return heads

    def _decode(
        self,
        step: Step,
        pages: tuple[Tensor, ...],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *rope: Tensor,
        gate: Tensor | None = None,
    ) -> Tensor:
        options = self._scoring()
        options |= {"interleaved": self.interleaved, "gate": gate}
        if self.head_norms is not None:
            of_q, of_k = self.head_norms
            options |= {"q_norm_weight": of_q.weight, "k_norm_weight": of_k.weight}
            options |= {"eps": of_q.eps, "offset": of_q.offset}
        k_cache, v_cache = (cache.transpose(1, 2) for cache in pages)
        options |= {"block_table": step.batch.pages[self.window].table, "query_length": step.batch.width}
        return ops.attention_step(q, k, v, k_cache, v_cache, step.batch.lengths, *rope, **options)

    def _chunks(self, step: Step, pages: tuple[Tensor, ...], q: Tensor, k: Tensor, v: Tensor, *rope: Tensor) -> Tensor:
        indices = step.batch.pages[self.window]
        if self.head_norms is not None:
            q, k = self.head_norms[0](q), self.head_norms[1](k)
        cos, sin = (table[None] for table in rope)
        q, k = q.transpose(0, 1)[None], k.transpose(0, 1)[None]
        rotated = ops.rope(q, k, cos, sin, rotary_dim=cos.shape[2], interleaved=self.interleaved)
        q, k = (heads[0].transpose(0, 1) for heads in rotated)
        ops.write_kv_pages(k, v, pages[0], pages[1], indices.slots)
        if indices.context.shape[1]:
            k, v = (cache[tuple(indices.context)] for cache in pages)
        starts = (indices.query_starts, indices.key_starts)
        return ops.attention_varlen(q, k, v, *starts, q.shape[0], k.shape[0], causal=True, **self._scoring())

    def _scoring(self) -> dict[str, Any]:
        return {"scale": self.scale, "softcap": self.softcap, "window": self.window, "sinks": self.sinks}
