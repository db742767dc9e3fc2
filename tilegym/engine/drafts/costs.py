"""Roughly how long a step takes, from a model's sizes. It only ranks the lengths of a draft."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilegym.engine.feed_forward import Experts
from tilegym.engine.layers import Decoder
from tilegym.engine.memory import Memory


class Machine(NamedTuple):
    """In microseconds."""

    bytes_read: float  # in each
    bytes_multiplied: float  # in each: of weights, times the tokens that meet them
    layer: float  # the gaps between a layer's kernels
    launch: float  # of one more


_GPU = Machine(3e6, 6e8, 14.0, 3.0)  # an H100
_CPU = Machine(2e4, 2e5, 400.0, 100.0)
_EAGER_LAYER = 600.0  # of Python, on either


class Costs(NamedTuple):
    machine: Machine
    layers: int
    recurrent_layers: int
    weight_bytes: float  # that every token meets
    expert_bytes: float
    expert_share: float  # that one token meets
    state_bytes: int  # of one sequence's slot
    cache_bytes: int  # of its pages

    @classmethod
    def of(cls, decoder: Decoder, memory: Memory, length: int) -> "Costs":
        """For sequences of about this length."""
        mixtures = [x.side_experts.experts if x.side_experts else x.mlp for x in decoder.layers]
        experts = [each for each in mixtures if isinstance(each, Experts)]
        expert_bytes = sum(_bytes_in((each.gate_up, each.down)) for each in experts)
        share = experts[0].router.top_k / experts[0].router.logits.weight.out_features if experts else 0.0
        return cls(
            _GPU if decoder.norm.weight.is_cuda else _CPU,
            len(decoder.layers),
            len({layer for pool in memory.slot_pools for layer, _ in pool.blocks}),
            _bytes_in((decoder.layers, decoder.head)) - expert_bytes,
            expert_bytes,
            share,
            sum(pool.block_bytes for pool in memory.slot_pools),
            sum(pool.block_bytes * pool.blocks_for(length) for pool in memory.page_pools),
        )

    @classmethod
    def eager(cls, device: torch.device, layers: int, weight_bytes: int) -> "Costs":
        """For a model that is not on the engine."""
        machine = _GPU if device.type == "cuda" else _CPU
        return cls(machine._replace(layer=_EAGER_LAYER), layers, 0, weight_bytes, 0, 0, 0, 0)

    def step(self, rows: int, width: int) -> float:
        machine, tokens = self.machine, rows * width
        weights = self.weight_bytes + self.expert_bytes * (1 - (1 - self.expert_share) ** tokens)
        # Each token reads its sequence's pages, but all after the first find them in the L2 cache.
        states = 2 * tokens * self.state_bytes + rows * (width + 1) / 2 * self.cache_bytes
        products = tokens * (self.weight_bytes + self.expert_bytes * self.expert_share)
        launches = 0 if width == 1 else 4 * self.layers + 3 * width * self.recurrent_layers
        gaps = self.layers * machine.layer + launches * machine.launch
        return (weights + states) / machine.bytes_read + products / machine.bytes_multiplied + gaps


def _bytes_in(value: Any) -> int:
    if isinstance(value, tuple):
        return sum(map(_bytes_in, value))
    return value.nbytes if isinstance(value, Tensor) else 0
