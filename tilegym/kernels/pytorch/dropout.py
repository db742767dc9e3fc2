import torch
import torch.nn.functional as F
from torch import Tensor

from tilegym._philox import KEY_STEPS, MULTIPLIERS, ROUNDS, UNUSED_BITS, WORD, threshold_and_scale
from tilegym.kernels.pytorch.common import is_dtensor, reference, widened


def philox(counter: Tensor, key: Tensor) -> Tensor:
    """Four random words from each of `[..., 4]`, and `[2]`. A word is the low half of an int64."""
    even, odd = counter[..., 0::2], counter[..., 1::2]
    multipliers, key_steps = (torch.stack([key.new_full((), x) for x in pair]) for pair in (MULTIPLIERS, KEY_STEPS))
    for _ in range(ROUNDS):
        products = (even * multipliers).flip(-1)
        even, odd, key = ((products >> 32) ^ odd ^ key) & WORD, products, key + key_steps
    return torch.stack((even, odd & WORD), -1).flatten(-2)


@reference
def dropout(x: Tensor, seed: int, p: float, training: bool, inplace: bool) -> Tensor:
    counters = _words(torch.arange((x.numel() + 3) // 4, device=x.device))
    key = _words(torch.full((), seed, dtype=torch.int64, device=x.device))
    words = philox(F.pad(counters, (0, 2)), key).flatten()[: x.numel()].view(x.shape)
    threshold, scale = threshold_and_scale(p)
    kept = words >> UNUSED_BITS >= threshold
    if is_dtensor(x):  # each rank has made the whole mask
        kept = x.from_local(kept, x.device_mesh)  # type: ignore[attr-defined]
    return torch.where(kept, widened(x) * scale, 0).to(x.dtype)


def _words(x: Tensor) -> Tensor:
    return torch.stack((x, x >> 32), -1) & WORD
