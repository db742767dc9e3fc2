"""Softmax along any axis, over launchers that take matrices and work along their rows."""

import math
from collections.abc import Callable

from torch import Tensor

from tilegym.kernels.registration import KernelBackend
from tilegym.kernels.shared import defers


def register(backend: KernelBackend, forward: Callable[..., None], backward: Callable[..., None]) -> None:
    @backend.implements("softmax", defers=defers.softmax)
    def softmax(x: Tensor, *, dim: int) -> Tensor:
        return along(dim, forward, x)

    @backend.implements_training_op
    def softmax_backward(grad: Tensor, out: Tensor, dim: int) -> Tensor:
        return along(dim, backward, grad, out)


def along(dim: int, launch: Callable[..., None], *inputs: Tensor) -> Tensor:
    """Call `launch` on the inputs and then a new result, each as a matrix whose rows run along `dim`."""
    out = inputs[0].new_empty(inputs[0].shape)
    if out.numel() == 0:
        return out
    width = out.shape[dim] if out.ndim else 1
    is_last = math.prod(out.shape[dim:]) == width
    rows = [(x if is_last else x.movedim(dim, -1)).reshape(-1, width) for x in inputs]
    result = out.view(-1, width) if is_last else out.new_empty(rows[0].shape)
    launch(*rows, result)
    if not is_last:
        moved = out.movedim(dim, -1)
        moved.copy_(result.view(moved.shape))
    return out
