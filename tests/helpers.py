import pytest
import torch

from tilegym import testing

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"

each_dtype = pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32], ids=["bf16", "fp16", "fp32"]
)
each_backend = pytest.mark.parametrize("backend", ["cutile", "pytorch"])


def randn(*shape, dtype=torch.bfloat16, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def off_by_one(x):
    """The same values, starting one element into their storage, so that nothing is aligned."""
    return torch.cat((x.new_zeros(1), x.flatten()))[1:].view(x.shape)


def check(op, *args, **kwargs):
    return testing.assert_matches_reference(op, *args, backend="cutile", **kwargs)
