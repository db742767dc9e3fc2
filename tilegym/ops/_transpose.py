"""A matrix's transpose, in memory of its own."""

from torch import Tensor

from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.ops._checks import FLOAT8S, FLOATS, check_shape, check_tensor
from tilegym.ops._gradients.transpose import TRANSPOSE_TRAINING
from tilegym.ops._out import call_into

_TRANSPOSE = get_op("transpose")


@built_in(
    _TRANSPOSE, "Tensor inp, Tensor? out", lambda inp, out: inp.new_empty(inp.T.shape), training=TRANSPOSE_TRAINING
)
def transpose(
    inp: Tensor, out: Tensor | None = None, static_persistent: bool | None = None, *, backend: str | None = None
) -> Tensor:
    """A matrix's transpose, in dense memory of its own.

    Args:
        inp: `[M,N]`, in any float dtype or in float8.
        out: gets the result, if it is given. Not for calls that need gradients.
        static_persistent: NVIDIA's, with no effect.

    Returns:
        `[N,M]` in inp's dtype.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape.

    Example:
        >>> ops.transpose(torch.randn(2, 3)).stride()
        (2, 1)
    """
    check_tensor("inp", inp, FLOATS | FLOAT8S)
    check_shape("inp", inp, "M", "N")
    return call_into(_TRANSPOSE, backend, inp, out, inp.shape[1], inp.shape[0])
