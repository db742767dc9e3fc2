import torch

from tests.helpers import DEVICE, randn, tensor


def _top_k_top_p(n):
    top_k, top_p = tensor([20, 0, 300] * n, torch.int64)[:n], tensor([0.8] * n, torch.float32)
    return (randn(n, 500, scale=2), top_k, top_p), {"min_tokens_to_keep": 2}


def _repetition_penalty(n):
    return (randn(n, 500, scale=2), torch.randint(-1, 501, (n, 40), device=DEVICE), 1.3), {}


def _choose_tokens(n):
    delays = randn(n, 504, dtype=torch.float32).exp()
    return (randn(n, 504, scale=2), delays), {"temperature": 0.7, "top_k": 20, "top_p": 0.8137, "min_p": 0.0137}


FORWARD_ONLY = {"top_k_top_p": _top_k_top_p, "repetition_penalty": _repetition_penalty, "choose_tokens": _choose_tokens}
