import torch
import torch.nn.functional as F
from torch import Tensor

from tilegym.kernels.pytorch.common import reference, widened
from tilegym.kernels.shared.constants import E4M3_MAX, SMALLEST_SCALE


@reference
def per_token_group_quant_fp8(x: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    width = x.shape[-1]
    count = (width + group_size - 1) // group_size
    size = max(min(group_size, width), 1)
    groups = F.pad(widened(x), (0, count * size - width)).unflatten(-1, (count, size))
    scales = (groups.abs().amax(-1) * (1 / E4M3_MAX)).clamp(min=SMALLEST_SCALE)
    values = (groups * scales.reciprocal()[..., None]).flatten(-2)[..., :width]
    return values.to(torch.float8_e4m3fn).contiguous(), scales
