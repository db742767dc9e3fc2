"""The ops on a paged cache."""

import torch

from tests.helpers import DEVICE, randn, tensor


def _paged_attention(n):
    cache = (randn(12, 16, 3, 96), randn(12, 16, 3, 96), torch.randperm(12, device=DEVICE).view(2, 6), tensor([90, 75]))
    options = {"causal": True, "window": 50, "return_lse": True, "sinks": randn(6), "k_scale": tensor([0.5, 2.0, 1.0])}
    return (randn(2, 6, n, 96), *cache), options


def _write_kv_pages(n):
    """The pages are its results, so they come from `new_empty`, which a test surrounds with canaries."""
    k, v = randn(n, 3, 96), randn(n, 3, 96)
    pages = (k.new_empty((n, 3, 3, 96)).zero_() for _ in range(2))
    return (k, v, *pages, torch.arange(n, device=DEVICE) * 4 - 1), {"v_scale": tensor([0.5, 2.0, 1.0])}


FORWARD_ONLY = {"paged_attention": _paged_attention}
WRITING = {"write_kv_pages": _write_kv_pages}
