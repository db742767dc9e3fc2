import torch
from torch import Tensor

from tilegym.kernels.pytorch.common import reference


@reference
def transpose(inp: Tensor, out: Tensor | None) -> Tensor:
    return inp.T.clone(memory_format=torch.contiguous_format) if out is None else out.copy_(inp.T)
