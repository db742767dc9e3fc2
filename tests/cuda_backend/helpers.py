import pytest
import torch

from tilegym import testing

on_hopper = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]


def randn(*shape, dtype=torch.bfloat16, scale=1.0):
    return torch.randn(shape, device="cuda", dtype=dtype).mul_(scale)


def check(op, *args, **kwargs):
    return testing.assert_matches_reference(op, *args, backend="cuda", **kwargs)


def check_gradients(op, first, *args, **kwargs):
    leaf = first.detach().requires_grad_()
    return testing.assert_gradients_match_reference(op, leaf, *args, backend="cuda", **kwargs)
