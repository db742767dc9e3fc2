from torch import Tensor

from tilegym.kernels.pytorch.common import reference


@reference
def softmax(x: Tensor, *, dim: int) -> Tensor:
    return x.softmax(dim).to(x.dtype)  # autocast makes it fp32
