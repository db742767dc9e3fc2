import torch
import torch.nn.functional as F
from torch import Tensor

from tilegym._layout import NVFP4_GROUP, NVFP4_TILE
from tilegym.kernels.pytorch.common import reference, widened
from tilegym.kernels.pytorch.rms_norm import rms_norm
from tilegym.kernels.shared.constants import E2M1_MAX, E4M3_MAX, SMALLEST_SCALE, TIE_LIFT

_E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)  # between 0, 0.5, 1, 1.5, 2, 3, 4 and 6


@reference
def per_token_group_quant_fp8(x: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    width = x.shape[-1]
    count = (width + group_size - 1) // group_size
    size = max(min(group_size, width), 1)
    groups = F.pad(widened(x), (0, count * size - width)).unflatten(-1, (count, size))
    scales = (groups.abs().amax(-1) * (1 / E4M3_MAX)).clamp(min=SMALLEST_SCALE)
    values = (groups * scales.reciprocal()[..., None]).flatten(-2)[..., :width]
    return values.to(torch.float8_e4m3fn).contiguous(), scales


@reference
def rms_norm_quant_fp8(
    x: Tensor, weight: Tensor, eps: float, group_size: int, *, offset: float
) -> tuple[Tensor, Tensor]:
    normed = rms_norm(widened(x), (x.shape[-1],), weight, eps, None, offset=offset)
    return per_token_group_quant_fp8(normed, group_size)


@reference
def nvfp4_quantize(x: Tensor, s_enc: float) -> tuple[Tensor, Tensor]:
    """The results are bits, which are defined by fp32's arithmetic whatever the dtype of `x`."""
    groups = x.detach().float().unflatten(1, (x.shape[1] // NVFP4_GROUP, NVFP4_GROUP))
    largest = groups.abs().amax(2, keepdim=True)
    scales = largest / torch.full_like(largest, E2M1_MAX) * s_enc  # by a number, a GPU would multiply by 1/6
    scales = torch.where(largest.isfinite(), scales.clamp(max=E4M3_MAX), torch.nan).to(torch.float8_e4m3fn)
    factors = torch.where(scales.float() > 0, torch.full_like(largest, s_enc) / scales.float(), 0)
    sizes = (groups.abs() * factors).nan_to_num(E2M1_MAX) + TIE_LIFT
    codes = 8 * groups.signbit().to(torch.uint8)
    for below, middle in enumerate(_E2M1_MIDPOINTS):  # a tie goes to the even code
        codes = codes + (sizes >= TIE_LIFT + middle if below % 2 else sizes > TIE_LIFT + middle)
    codes = codes.flatten(1)
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).contiguous(), _in_tiles(scales.view(torch.uint8)[:, :, 0])


def _in_tiles(scales: Tensor) -> Tensor:
    (rows, groups), height, width = scales.shape, NVFP4_TILE[0], NVFP4_TILE[1] // NVFP4_GROUP
    down, across = (rows + height - 1) // height, (groups + width - 1) // width
    padded = F.pad(scales, (0, across * width - groups, 0, down * height - rows))
    return padded.reshape(down, height // 32, 32, across, width).permute(0, 3, 2, 1, 4).flatten()
