import torch

from tests.helpers import under_test
from tilegym.testing.accuracy import as_tuple


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, requires_grad=dtype.is_floating_point and torch.is_grad_enabled())


def serve(op, *args, **kwargs):
    """With gradients on, the backward pass too."""
    results = as_tuple(op(*args, **kwargs, backend=under_test()))
    if torch.is_grad_enabled():
        torch.autograd.backward(results, list(map(torch.empty_like, results)))


def trained(work):
    return torch.enable_grad()(work)
