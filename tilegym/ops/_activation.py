"""Activations, alone and as gates."""

from typing import Any

from torch import Tensor

from tilegym._activations import GELUS
from tilegym._layout import halved
from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.ops._buckets import BY_ROWS
from tilegym.ops._checks import (
    check_activation,
    check_choice,
    check_has_features,
    check_int,
    check_like,
    check_shape,
    check_tensor,
    check_variants,
    input_or_x,
)
from tilegym.ops._gradients.activation import (
    GATED_ACTIVATION_TRAINING,
    GEGLU_TRAINING,
    GELU_TRAINING,
    RELU_TRAINING,
    SILU_AND_MUL_TRAINING,
)
from tilegym.ops._out import call_into

_GATED_ACTIVATION = get_op("gated_activation")
_SILU_AND_MUL = get_op("silu_and_mul")
_GELU = get_op("gelu")
_RELU = get_op("relu")
_GEGLU = get_op("geglu")


@built_in(
    _GATED_ACTIVATION,
    "Tensor gate, Tensor up, str activation",
    lambda gate, up, **_: gate.new_empty(gate.shape),
    training=GATED_ACTIVATION_TRAINING,
    buckets=BY_ROWS,
)
def gated_activation(gate: Tensor, up: Tensor, *, activation: str = "silu", backend: str | None = None) -> Tensor:
    """`activation(gate) * up`, in one pass.

    Args:
        gate, up: of one shape and one float dtype.
        activation: "silu", "gelu" or "gelu_tanh".

    Returns:
        A tensor of gate's shape and dtype.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or the activation is unknown.

    Example:
        >>> ops.gated_activation(torch.tensor([0.0, 20.0]), torch.tensor([5.0, 2.0]))
        tensor([ 0., 40.])
    """
    check_tensor("gate", gate)
    check_like("up", up, gate)
    check_shape("up", up, *gate.shape)
    check_activation(activation)
    return _GATED_ACTIVATION(backend, (gate, up), {"activation": activation})


@built_in(
    _SILU_AND_MUL,
    "Tensor input, Tensor? out",
    lambda input, out: input.new_empty((*input.shape[:-1], input.shape[-1] // 2)),
    training=SILU_AND_MUL_TRAINING,
)
def silu_and_mul(input: Tensor, out: Tensor | None = None, *, backend: str | None = None, **variant: Any) -> Tensor:
    """`silu(first half) * second half` of the last dimension.

    Args:
        input: `[...,2N]`, in any float dtype.
        out: gets the result, if it is given. Not for calls that need gradients.

    Returns:
        `[...,N]` in input's dtype.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or the last dimension is odd.

    Example:
        >>> ops.silu_and_mul(torch.tensor([0.0, 20.0, 5.0, 2.0]))
        tensor([ 0., 40.])
    """
    check_variants("silu_and_mul", variant)
    check_tensor("input", input)
    check_has_features("input", input)
    if input.shape[-1] % 2:
        raise ValueError(f"input: expected an even last dimension, got {input.shape[-1]}")
    return call_into(_SILU_AND_MUL, backend, input, out, *input.shape[:-1], input.shape[-1] // 2)


@built_in(_GELU, "Tensor input, str approximate", lambda input, _: input.new_empty(input.shape), training=GELU_TRAINING)
def gelu(input: Tensor | None = None, approximate: str = "none", *, backend: str | None = None, **alias: Any) -> Tensor:
    """The Gaussian error linear unit, as torch's.

    Args:
        input: of any shape and float dtype. It may also be given as `x`.
        approximate: "none" is the exact form, and "tanh" the approximation.

    Returns:
        A tensor of input's shape and dtype.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or `approximate` is unknown.

    Example:
        >>> ops.gelu(torch.tensor([0.0, 1.0]))
        tensor([0.0000, 0.8413])
    """
    input = input_or_x("gelu", input, alias)
    _check_approximate(approximate)
    return _GELU(backend, (input, approximate), {})


@built_in(_RELU, "Tensor x", lambda x: x.new_empty(x.shape), training=RELU_TRAINING)
def relu(x: Tensor, *, backend: str | None = None) -> Tensor:
    """`max(x, 0)`. A NaN stays one.

    Args:
        x: of any shape and float dtype.

    Returns:
        A tensor of x's shape and dtype.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape.

    Example:
        >>> ops.relu(torch.tensor([-1.0, 2.0]))
        tensor([0., 2.])
    """
    check_tensor("x", x)
    return _RELU(backend, (x,), {})


@built_in(
    _GEGLU,
    "Tensor input, int dim, str approximate",
    lambda input, dim, _: input.new_empty(halved(input, dim)),
    training=GEGLU_TRAINING,
)
def geglu(input: Tensor, dim: int = -1, approximate: str = "none", *, backend: str | None = None) -> Tensor:
    """`first half * gelu(second half)` along `dim`. Mind that `silu_and_mul` activates the other half.

    Args:
        input: in any float dtype, with an even size along `dim`.
        approximate: as in `gelu`.

    Returns:
        A tensor in input's dtype, half as long along `dim`.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or `approximate` is unknown.

    Example:
        >>> ops.geglu(torch.tensor([5.0, 2.0, 0.0, 20.0]))
        tensor([ 0., 40.])
    """
    check_tensor("input", input)
    check_has_features("input", input)
    check_int("dim", dim, -input.ndim, input.ndim - 1)
    if input.shape[dim] % 2:
        raise ValueError(f"input: expected an even size along dim {dim}, got {input.shape[dim]}")
    _check_approximate(approximate)
    return _GEGLU(backend, (input, dim % input.ndim, approximate), {})


def _check_approximate(approximate: str) -> None:
    check_choice("approximate", approximate, tuple(GELUS))
