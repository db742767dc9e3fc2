"""Experts in compressed-tensors' formats.

The library quantises only linear layers, so transformers widens those of each expert as it joins them. `PackedExperts`
has each kind of the checkpoint's tensors in a stack, with the gate's above the up projection's.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tilegym._originals import home_of
from tilegym._quantized import QuantizedWeight
from tilegym.transformers.layers import activation_name, activation_of
from tilegym.transformers.quantizers import compressed_tensors
from tilegym.transformers.quantizers.products import mix_experts
from tilegym.transformers.quantizers.stored import Stored, StoredExperts, UnknownVariant, tensor

NAME = compressed_tensors.NAME

_HOME_OF_PLAIN_GATE = "transformers.integrations.moe"


def suffix_of(name: str) -> str:
    """That of the stack of a layer's tensors of this name."""
    return name.removeprefix("weight") if name.startswith("weight") else f"_{name}"


class PackedExperts(nn.Module):
    """In place of `dense`. The other three are one expert's layers, as the library has laid them out."""

    def __init__(self, dense: Any, gate: Any, up: Any, down: Any) -> None:
        super().__init__()
        if home_of(dense._apply_gate) != _HOME_OF_PLAIN_GATE or not dense.is_concatenated:
            raise UnknownVariant("has a gate of its own, such as one with a clamp")
        if getattr(dense, "has_post_expert_norm", False):
            raise UnknownVariant("has a norm after it")
        if activation_of(dense) is None:
            raise UnknownVariant(f"has {activation_name(dense)}, for which there is no kernel")
        if not all(map(compressed_tensors.is_packed, (gate, up, down))):
            raise UnknownVariant("is packed only in part")
        if gate.quantization_scheme.weights != up.quantization_scheme.weights:
            raise UnknownVariant("has other schemes for its gate and its up projection")
        self.num_experts, self.act_fn = dense.num_experts, dense.act_fn
        self.kinds: dict[str, tuple[str, tuple[int, int]]] = {}  # each stack's format and block
        self._add_stacks("gate_up_proj", gate, 2)
        self._add_stacks("down_proj", down, 1)

    def _add_stacks(self, name: str, layer: Any, count: int) -> None:
        weight, rows = compressed_tensors.read(layer).weight, layer.out_features
        block = (rows, layer.in_features) if layer.weight_scale.numel() == 1 else weight.block
        if count > 1 and rows % (block[0] if weight.zeros is None else 8):
            raise UnknownVariant(f"has {rows} rows, which do not fill their blocks or words")
        self.kinds[name] = weight.format, block
        for key, x in layer.named_parameters():
            stack = x.new_empty((self.num_experts, count * len(x), *x.shape[1:]))
            setattr(self, name + suffix_of(key), nn.Parameter(stack, requires_grad=False))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return mix_experts(read(self), hidden_states, top_k_index, top_k_weights)


def read(module: Any) -> StoredExperts:
    options = (("activation", activation_of(module)),)
    return StoredExperts(_matrices(module, "gate_up_proj"), _matrices(module, "down_proj"), options)


def _matrices(module: Any, name: str) -> Stored:
    own, (format_name, block) = module._parameters, module.kinds[name]
    codes = tensor(module, name if name in own else f"{name}_packed")
    scales = torch.atleast_3d(tensor(module, f"{name}_scale"))  # a scale per tensor has one axis less
    zeros = tensor(module, f"{name}_zero_point") if f"{name}_zero_point" in own else None
    return Stored(QuantizedWeight(format_name, codes, scales, block, zeros))
