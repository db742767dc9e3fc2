"""Mamba2's state-space recurrence."""

import torch
from torch import Tensor

from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.ops._checks import FLOATS, autocast, check_int, check_like, check_shape, check_tensor, format_shape
from tilegym.ops._gradients.mamba2 import MAMBA2_CHUNK_FORWARD_TRAINING

_FORWARD = get_op("mamba2_chunk_forward")
_BACKWARD = get_op("mamba2_chunk_backward")

_INPUTS = "Tensor x, Tensor a, Tensor b, Tensor c, Tensor d, Tensor dt, Tensor init_state"


def _dense_like(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in tensors)


@built_in(
    _FORWARD,
    f"{_INPUTS}, SymInt chunk_size",
    lambda *args: _dense_like(args[0], args[6]),
    training=MAMBA2_CHUNK_FORWARD_TRAINING,
)
def mamba2_chunk_forward(
    x: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor,
    dt: Tensor,
    init_state: Tensor,
    chunk_size: int = 64,
    *,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Mamba2's recurrence. For each token in turn: `S = exp(a * dt) * S + dt * outer(x, b)`, `y = S @ c + d * x`.

    It has backward kernels, and keeps only its inputs for them.

    Args:
        x: `[B,T,H,P]`, in any float dtype.
        a: `[H]`, like `d`. It is used as given, and so is `dt`: there is no negation, bias or softplus.
        b, c: `[B,T,G,N]` in x's dtype. Head h uses group `h // (H / G)`.
        dt: `[B,T,H]`.
        init_state: S before the first token, `[B,H,P,N]`, in any float dtype.
        chunk_size: need not divide T. It changes the result by rounding at most, and a kernel picks its own.

    Returns:
        y, like x; and the last S, like `init_state`.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape.

    Example:
        >>> x, (b, c), dt = torch.randn(1, 5, 2, 8), torch.randn(2, 1, 5, 1, 16), torch.rand(1, 5, 2)
        >>> y, state = ops.mamba2_chunk_forward(x, -torch.ones(2), b, c, torch.ones(2), dt, torch.zeros(1, 2, 8, 16))
        >>> y.shape, state.shape
        (torch.Size([1, 5, 2, 8]), torch.Size([1, 2, 8, 16]))
    """
    return _FORWARD(backend, (*_checked(x, a, b, c, d, dt, init_state, chunk_size), chunk_size), {})


@built_in(
    _BACKWARD, f"{_INPUTS}, Tensor dout, Tensor dfinal_state, SymInt chunk_size", lambda *args: _dense_like(*args[:7])
)
def mamba2_chunk_backward(
    x: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor,
    dt: Tensor,
    init_state: Tensor,
    dout: Tensor,
    dfinal_state: Tensor,
    chunk_size: int = 64,
    state_dtype: torch.dtype = torch.float32,
    *,
    backend: str | None = None,
) -> tuple[Tensor, ...]:
    """The gradients of `mamba2_chunk_forward`'s inputs, from those of its two results.

    Args:
        x, a, b, c, d, dt, init_state, chunk_size: as in the forward pass.
        dout: y's gradient, `[B,T,H,P]` in x's dtype.
        dfinal_state: the last state's gradient, `[B,H,P,N]`.
        state_dtype: changes them by rounding at most: a state is carried in fp32, and enters a product in x's dtype.

    Returns:
        The gradients of the first seven arguments, each with its argument's shape and dtype.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape.

    Example:
        >>> x, (b, c), dt = torch.randn(1, 5, 2, 8), torch.randn(2, 1, 5, 1, 16), torch.rand(1, 5, 2)
        >>> a, d, state = -torch.ones(2), torch.ones(2), torch.zeros(1, 2, 8, 16)
        >>> len(ops.mamba2_chunk_backward(x, a, b, c, d, dt, state, torch.ones_like(x), torch.zeros_like(state)))
        7
    """
    inputs = _checked(x, a, b, c, d, dt, init_state, chunk_size)
    (dout,) = autocast(dout)
    check_like("dout", dout, inputs[0])
    check_shape("dout", dout, *x.shape)
    check_tensor("dfinal_state", dfinal_state, beside=x)
    check_shape("dfinal_state", dfinal_state, *init_state.shape)
    if state_dtype not in FLOATS:
        raise TypeError(f"state_dtype: expected a floating-point dtype, got {state_dtype!r}")
    return _BACKWARD(backend, (*inputs, dout, dfinal_state, chunk_size), {})


def _checked(
    x: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, dt: Tensor, init_state: Tensor, chunk_size: int
) -> tuple[Tensor, ...]:
    x, b, c = autocast(x, b, c)
    check_tensor("x", x)
    check_shape("x", x, "B", "T", "H", "P")
    batch, tokens, heads, width = x.shape
    check_like("b", b, x)
    check_shape("b", b, batch, tokens, "G", "N")
    groups, features = b.shape[2:]
    if groups == 0 or features == 0 or heads % groups:
        raise ValueError(f"b: expected groups that divide x's {heads} heads, and features, got {format_shape(b.shape)}")
    check_like("c", c, x)
    check_shape("c", c, *b.shape)
    for name, tensor, shape in (
        ("a", a, (heads,)),
        ("d", d, (heads,)),
        ("dt", dt, (batch, tokens, heads)),
        ("init_state", init_state, (batch, heads, width, features)),
    ):
        check_tensor(name, tensor, beside=x)
        check_shape(name, tensor, *shape)
    check_int("chunk_size", chunk_size, 1)
    return x, a, b, c, d, dt, init_state
