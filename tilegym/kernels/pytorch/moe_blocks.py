import torch
import torch.nn.functional as F
from torch import Tensor

from tilegym._layout import SCALE_BLOCK, aligned_sizes
from tilegym.kernels.pytorch.activation import activate
from tilegym.kernels.pytorch.common import check_offsets, reference, widened, without_autocast
from tilegym.kernels.pytorch.moe import project_sorted, scaled
from tilegym.kernels.shared.constants import GELU_CUBIC, GELU_TANH_SCALE, NORMAL_PEAK, SQRT_HALF


@reference
def moe_align_block_size(topk_ids: Tensor, block_size: int, num_experts: int) -> tuple[Tensor, ...]:
    count, device = topk_ids.numel(), topk_ids.device
    length, blocks, *_ = aligned_sizes(count, block_size, num_experts)
    ids, order = _or_past_the_end(topk_ids.flatten(), num_experts).sort(stable=True)
    starts = torch.searchsorted(ids, torch.arange(num_experts + 1, device=device))
    sizes = starts.diff()
    offsets = F.pad(((sizes + block_size - 1) // block_size * block_size).cumsum(0), (1, 0))
    places = torch.where(ids < num_experts, (offsets - starts)[ids] + torch.arange(count, device=device), length)
    sorted_ids = order.new_full((length + 1,), count).scatter(0, places, order)[:length]
    experts = torch.searchsorted(offsets, torch.arange(blocks, device=device) * block_size, right=True) - 1
    results = (sorted_ids, torch.where(experts < num_experts, experts, -1), offsets[-1:], offsets, sizes.amax()[None])
    return tuple(result.int() for result in results)


@reference
def sorted_expert_matmul(
    x: Tensor,
    weights: Tensor,
    sorted_ids: Tensor,
    expert_ids: Tensor,
    padded_total: Tensor,
    block_size: int,
    out: Tensor | None,
    *,
    top_k: int,
    topk_weights: Tensor | None,
    x_scale: Tensor | None,
    weight_scale: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    count, (experts, width, _) = x.shape[0] * top_k, weights.shape
    if x_scale is not None and weight_scale is not None:
        wide = torch.promote_types(dtype, torch.float32)
        x, weights = scaled(x, x_scale, 1, wide), scaled(weights, weight_scale, SCALE_BLOCK, wide)
    elif dtype != x.dtype:
        x, weights = widened(x), widened(weights)
    places = torch.arange(sorted_ids.shape[0], device=x.device)
    targets = torch.where(places < padded_total, _or_past_the_end(sorted_ids, count), count)
    ids = torch.where(targets < count, _or_past_the_end(expert_ids, experts)[places // block_size], experts)
    ids, order = ids.sort(stable=True)
    targets = torch.where(ids < experts, targets[order], count)
    with without_autocast(x):
        products = project_sorted(_with_zeros(x)[targets // top_k], ids, weights)
    if topk_weights is not None:
        products = products * widened(_with_zeros(topk_weights))[targets][:, None]
    before = x.new_zeros((count + 1, width), dtype=dtype) if out is None else _with_zeros(out)
    return before.index_copy(0, targets, products.to(dtype))[:count]


@reference
def expert_activation_backward(
    grad: Tensor,
    h: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    offsets: Tensor,
    token_ids: Tensor,
    weight_ids: Tensor,
    grad_h: Tensor | None,
    activated: Tensor | None,
    *,
    activation: str,
    gated: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    rows, (experts, inner, _) = h.shape[0], w2.shape
    check_offsets("offsets", offsets, rows)
    groups = torch.bucketize(torch.arange(rows, device=h.device), offsets.contiguous(), right=True) - 1
    tokens, places = _or_past_the_end(token_ids, grad.shape[0]), _or_past_the_end(weight_ids, rows)
    is_live = ((groups >= 0) & (groups < experts) & (tokens < grad.shape[0]) & (places < rows))[:, None]
    with without_autocast(h):
        grads = widened(project_sorted(_with_zeros(grad)[tokens], groups.clamp(min=0), w2))
    weights = _with_zeros(topk_weights)[places][:, None].to(grads.dtype)
    values, slopes = _activate_with_slope(widened(h[:, :inner]), activation)
    if gated:
        up = widened(h[:, inner:])
        values, slopes = values * up, torch.cat((slopes * up, values), 1)
    results = ((grads * weights).repeat(1, 2 if gated else 1) * slopes, grads * values, values * weights)
    of_h, of_weights, weighted = (torch.where(is_live, result, 0) for result in results)
    return of_h.to(h.dtype), of_weights.sum(1), weighted.to(h.dtype)


def _activate_with_slope(x: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    if activation == "relu_squared":
        return x.relu().square(), 2 * x.relu()
    if activation == "relu":
        slope = (~(x <= 0)).to(x.dtype)
    elif activation == "gelu":
        slope = torch.erfc(x * -SQRT_HALF) / 2 + x * torch.exp(x * x / -2) * NORMAL_PEAK
    else:
        scale, cubic = (1.0, 0.0) if activation == "silu" else (GELU_TANH_SCALE, GELU_CUBIC)
        share = torch.sigmoid(scale * x * (1 + cubic * x * x))
        slope = share + x * share * (1 - share) * scale * (1 + 3 * cubic * x * x)
    return activate(x, activation), slope


def _or_past_the_end(ids: Tensor, size: int) -> Tensor:
    return torch.where((ids >= 0) & (ids < size), ids.long(), size)


def _with_zeros(x: Tensor) -> Tensor:
    """One more row, for the ids past the end."""
    return torch.cat((x, x.new_zeros((1, *x.shape[1:]))))
