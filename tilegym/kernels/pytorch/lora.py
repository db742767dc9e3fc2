import torch
import torch.nn.functional as F
from torch import Tensor

from tilegym.kernels.pytorch.activation import gated_activation
from tilegym.kernels.pytorch.common import reference, widened, without_autocast
from tilegym.kernels.pytorch.rms_norm import rms_norm


@reference
def lora_shrink(
    x: Tensor, downs: list[Tensor], *, part_features: int | None, norm_weight: Tensor | None, eps: float, offset: float
) -> Tensor:
    with without_autocast(x):
        wide = widened(x if norm_weight is None else rms_norm(x, (x.shape[1],), norm_weight, eps, None, offset=offset))
        joined, features = torch.cat([down.to(wide.dtype) for down in downs]), part_features or x.shape[1]
        return torch.stack(list(map(F.linear, wide.split(features, 1), joined.split(features, 1))))


@reference
def lora_expand(
    parts: Tensor,
    ups: list[Tensor],
    results: list[Tensor],
    *,
    targets: list[int],
    scales: list[float],
    up_biases: list[Tensor | None],
    gains: list[Tensor | None],
    numbers: list[int],
    choices: Tensor | None,
    biases: list[Tensor | None],
    activation: str | None,
    residual: Tensor | None,
) -> list[Tensor]:
    sums, wide = list(map(widened, results)), widened(results[0][:0]).dtype
    shrunk = parts.to(wide).sum(0).split([up.shape[1] for up in ups], 1)
    for own, up, target, scale, bias, gain, number in zip(
        shrunk, ups, targets, scales, up_biases, gains, numbers, strict=True
    ):
        with without_autocast(parts):
            update = F.linear(own, up.to(wide), None if bias is None else bias.to(wide))
        adapted = sums[target].add(update, alpha=scale)
        adapted = adapted if gain is None else adapted * gain
        sums[target] = adapted if choices is None else torch.where(choices[:, None] == number, adapted, sums[target])
    sums = [own if bias is None else own + bias for own, bias in zip(sums, biases, strict=True)]
    if activation is not None:
        sums = [gated_activation(*sums, activation=activation)]
    return [(own if residual is None else own + residual).to(results[0].dtype, copy=True) for own in sums]
