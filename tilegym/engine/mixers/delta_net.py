"""Qwen3.5's linear attention: a convolution, the gated delta rule, and a gated norm. Its state is a matrix per head."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilegym import ops
from tilegym.engine.memory import Store
from tilegym.engine.mixers import Step, joined
from tilegym.engine.mixers.recurrent import Convolution, decode_in_turn, runs_of
from tilegym.engine.pool import Block
from tilegym.weights.norm import Norm
from tilegym.weights.projection import Projection, project_each


class DeltaNet(NamedTuple):
    qkv: Projection
    z: Projection | None  # the norm's gate. None if it is among `qkv`'s features
    a: Projection | None  # for the decay. None if it is among `b`'s
    b: Projection  # for beta
    conv: Convolution
    a_log: Tensor
    dt_bias: Tensor
    norm: Norm
    out: Projection
    layer: int
    key_dim: int
    orders: tuple[Tensor, Tensor] | None = None  # which sort such mixed features into q, k, v, z and into b, a

    def stores(self, dtype: torch.dtype) -> list[Store]:
        state = Block((len(self.a_log), self.key_dim, len(self.norm.weight)), torch.float32)
        return [self.conv.store(self.layer, dtype), Store((self.layer, "recurrent"), state, False)]

    def __call__(self, x: Tensor, norm: Norm | None, step: Step) -> Tensor:
        qkv, z, a, b = self._project(x, norm)
        conv_states, states = (step.memory.tensor((self.layer, name)) for name in ("conv", "recurrent"))
        z, batch, parts = z.view(len(z), len(self.a_log), -1), step.batch, []
        if batch.decodes:
            convolved = self.conv.decode(qkv, conv_states, batch)

            def decode(rows: slice) -> Tensor:
                gates, state = (a[rows], b[rows], z[rows]), (states, batch.sources[rows], batch.targets[rows])
                weights: tuple[Any, ...] = (self.a_log, self.dt_bias, self.norm.weight, self.norm.eps)
                return ops.gated_delta_rule_step(*self._heads(convolved[rows]), *gates, *state, *weights)

            parts.append(decode_in_turn(batch, decode))
        if batch.has_chunks:
            g, beta = -self.a_log.float().exp() * F.softplus(a.float() + self.dt_bias), b.sigmoid()
            for run in runs_of(batch):
                heads = self._heads(self.conv.over(run, run.rows_of(qkv), conv_states))
                options: dict[str, Any] = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
                inputs = (*heads, run.rows_of(g), run.rows_of(beta))
                result, final = ops.chunk_gated_delta_rule(*inputs, initial_state=run.read(states), **options)
                assert final is not None
                run.write(states, final)
                parts.append(ops.gated_rms_norm(result.flatten(0, 1), z[run.tokens], self.norm.weight, self.norm.eps))
        return joined(parts).flatten(1)

    def _project(self, x: Tensor, norm: Norm | None) -> list[Tensor]:
        rows = project_each(x, norm, [part for part in (self.qkv, self.z, self.a, self.b) if part is not None])
        if self.orders is None:
            return rows
        qkvz, ba = (row.index_select(1, order) for row, order in zip(rows, self.orders, strict=True))
        values, (b, a) = len(self.a_log) * len(self.norm.weight), ba.chunk(2, 1)
        return [qkvz[:, :-values], qkvz[:, -values:], a, b]

    def _heads(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        values = len(self.a_log) * len(self.norm.weight)
        q, k = qkv[..., :-values].unflatten(-1, (2, -1, self.key_dim)).unbind(-3)
        return q, k, qkv[..., -values:].unflatten(-1, (len(self.a_log), -1))
