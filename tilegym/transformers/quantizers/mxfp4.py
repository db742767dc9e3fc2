"""gpt-oss's MXFP4 experts.

transformers' own layers hold them in a layout that a kernel from the Hub picks for each GPU, so those are never read.
`PackedExperts` has the checkpoint's tensors, under the checkpoint's names.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tilegym._quantized import QuantizedWeight
from tilegym.transformers.quantizers.products import mix_experts
from tilegym.transformers.quantizers.stored import Stored, StoredExperts, UnknownVariant, tensor

NAME = "transformers' MXFP4"

_BLOCK = 32


class PackedExperts(nn.Module):
    """In place of a `GptOssExperts`, of which it takes the sizes and the gate."""

    def __init__(self, dense: Any) -> None:
        super().__init__()
        self.num_experts, self.alpha, self.limit = dense.num_experts, dense.alpha, dense.limit
        for name in ("gate_up_proj", "down_proj"):
            experts, width, rows = getattr(dense, name).shape
            for end, shape in (("blocks", (width // _BLOCK, _BLOCK // 2)), ("scales", (width // _BLOCK,))):
                empty = torch.empty((experts, rows, *shape), dtype=torch.uint8, device=dense.down_proj.device)
                setattr(self, f"{name}_{end}", nn.Parameter(empty, requires_grad=False))
            setattr(self, f"{name}_bias", getattr(dense, f"{name}_bias"))

    def forward(self, hidden_states: Tensor, router_indices: Tensor, routing_weights: Tensor) -> Tensor:
        return mix_experts(read(self), hidden_states, router_indices, routing_weights)


def read(module: Any) -> StoredExperts:
    if not isinstance(module, PackedExperts):
        remedy = "load it with quantization_config=tilegym.transformers.packed_mxfp4()"
        raise UnknownVariant("has its experts in the layout of the Hub's kernels", remedy)
    gating = (("interleaved", True), ("limit", module.limit), ("alpha", module.alpha), ("up_offset", 1.0))
    return StoredExperts(_matrices(module, "gate_up_proj"), _matrices(module, "down_proj"), gating)


def _matrices(module: Any, name: str) -> Stored:
    codes, scales = tensor(module, f"{name}_blocks").flatten(-2), tensor(module, f"{name}_scales")
    return Stored(QuantizedWeight("mxfp4", codes, scales, (1, _BLOCK)), getattr(module, f"{name}_bias"))
