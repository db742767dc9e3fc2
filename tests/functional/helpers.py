import torch

from tests.helpers import randn
from tilegym.backend.implementation import tensors_in
from tilegym.testing import assert_close

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def operand(draw, *shape, dtype):
    """It may train, and its last two dims may lie the other way round in memory."""
    if len(shape) > 1 and draw.random() < 0.2:
        x = randn(*shape[:-2], shape[-1], shape[-2], dtype=dtype).mT
    else:
        x = randn(*shape, dtype=dtype) if shape else torch.ones((), dtype=dtype, device=randn(1).device)
    return x.requires_grad_(draw.random() < 0.7)


def outcome(function, args, kwargs, widen=False):
    """The result, and the gradient of each argument that trains."""

    def fresh(x):
        if not (isinstance(x, torch.Tensor) and x.is_floating_point()):
            return x
        return (x.double() if widen else x).detach().requires_grad_(x.requires_grad)

    args, kwargs = [fresh(x) for x in args], {name: fresh(x) for name, x in kwargs.items()}
    torch.manual_seed(1)
    result = function(*args, **kwargs)
    if not result.requires_grad:
        return [result]
    incoming = torch.randn(result.shape, generator=torch.Generator().manual_seed(2)).bfloat16().to(result)
    leaves = [x for x in tensors_in(*args, *kwargs.values()) if x.requires_grad]
    return [result, *torch.autograd.grad(result, leaves, incoming)]


def assert_as_close(actual, peer, exact):
    for ours, theirs, right in zip(actual, peer, exact, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if right.abs().max() < 1e-9:  # such as the gradient of a softmax over one key, where no error is relative
            assert ours.abs().max() < 4 * torch.finfo(ours.dtype).eps ** 0.5
        else:
            assert_close(ours, right, pytorch=theirs)
