"""Dropout, with a mask that follows from a seed."""

from torch import Tensor

from tilegym._torch_internals import is_transformed
from tilegym.backend.dispatcher import built_in
from tilegym.backend.implementation import needs_gradient
from tilegym.backend.op import get_op
from tilegym.backend.tracing import is_traced
from tilegym.ops._checks import check_flag, check_int, check_tensor, checked_float
from tilegym.ops._gradients.dropout import DROPOUT_TRAINING
from tilegym.ops._out import written_to

_DROPOUT = get_op("dropout")


@built_in(
    _DROPOUT,
    "Tensor x, SymInt seed, float p, bool training, bool inplace",
    lambda x, *_: x.new_empty(x.shape),
    training=DROPOUT_TRAINING,
)
def dropout(
    x: Tensor, seed: int, p: float = 0.5, training: bool = True, inplace: bool = False, *, backend: str | None = None
) -> Tensor:
    """Zero each element with probability p, and scale the rest by `1 / (1 - p)`.

    The mask follows from `seed` and an element's flat index alone. It is the same on every backend and for every dtype
    and stride, and torch's generator is neither read nor advanced. The backward pass makes it again, and so keeps
    nothing.

    Args:
        x: of any shape and float dtype. A dropped NaN or infinity is zero too.
        seed: any int of 64 bits. Pass a new one for each new mask, which compiles no new kernel. A CUDA graph replays
            the seed that it captured.
        p: at least 0. From 1 on, the result is zeros.

    Returns:
        A tensor of x's shape and dtype. It is x itself if `inplace`, or if not `training`.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or `seed` or `p` is out of range.

    Example:
        >>> ops.dropout(torch.ones(100), seed=7, p=0.5).unique()
        tensor([0., 2.])
    """
    check_tensor("x", x)
    check_int("seed", seed, -(2**63), 2**64 - 1)
    p = min(checked_float("p", p, 0.0), 1.0)
    check_flag("training", training)
    check_flag("inplace", inplace)
    if not training:
        return x  # so an implementation, which has the same signature, is always training
    seed = seed - 2**64 if seed >= 2**63 else seed  # the same 64 bits, as an int that torch can hold
    if not inplace:
        return _DROPOUT(backend, (x, seed, p, True, False), {})
    # An implementation writes only to dense memory that autograd does not follow, and a traced op to no argument.
    if is_traced() or is_transformed() or needs_gradient(x) or not x.is_contiguous():
        return x.copy_(_DROPOUT(backend, (x, seed, p, True, False), {}))
    return written_to(x, _DROPOUT(backend, (x, seed, p, True, True), {}))
