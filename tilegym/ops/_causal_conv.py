"""The short depthwise convolution over tokens that comes before a recurrence."""

from torch import Tensor

from tilegym._layout import empty_channels_like
from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.ops._checks import check_activation, check_documents, check_shape, check_tensor, check_writable
from tilegym.ops._gradients.causal_conv import CAUSAL_CONV1D_TRAINING
from tilegym.ops._out import mark_written

_CONV = get_op("causal_conv1d")
_UPDATE = get_op("causal_conv1d_update")


@built_in(
    _CONV,
    "Tensor x, Tensor weight, Tensor? bias, str? activation, Tensor? initial_state, Tensor? seq_idx",
    lambda x, *_, **__: empty_channels_like(x),
    training=CAUSAL_CONV1D_TRAINING,
)
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    seq_idx: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`activation(sum_j weight[c, j] * x[b, c, t - (W - 1) + j] + bias[c])`, in x's dtype and order in memory.

    Args:
        x: `[B,C,T]`, in any float dtype. The kernel is shaped for a transposed `[B,T,C]`, and the backward pass copies
            any other layout into that.
        weight: `[C,W]`; its last column meets the current token.
        bias: `[C]`.
        activation: None, "silu", "gelu" or "gelu_tanh".
        initial_state: `[B,C,L]` with L >= W - 1, the tokens before x, oldest first. By default they are zeros.
        seq_idx: `[B,T]`, int32 or int64, for packed documents. No token sees past a place where the number changes.
            `initial_state` counts as number 0, so a row whose first number is 0 goes on from it.

    Returns:
        `[B,C,T]`.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or the activation is unknown.

    Example:
        >>> x, weight, documents = torch.randn(1, 5, 64).mT, torch.randn(64, 4), torch.tensor([[0, 0, 0, 1, 1]])
        >>> y = ops.causal_conv1d(x, weight, activation="silu", seq_idx=documents)
    """
    _check_tokens(x)
    check_filter(x, weight, bias, activation)
    if initial_state is not None:
        _check_state("initial_state", initial_state, x, weight)
    check_documents(seq_idx, x, x.shape[0], x.shape[2])
    options = {"activation": activation, "initial_state": initial_state, "seq_idx": seq_idx}
    return _CONV(backend, (x, weight, bias), options)


@built_in(
    _UPDATE,
    "Tensor x, Tensor(a!) conv_state, Tensor weight, Tensor? bias, str? activation",
    lambda x, *_, **__: empty_channels_like(x),
)
def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    backend: str | None = None,
) -> Tensor:
    """`causal_conv1d` after the tokens in `conv_state`. **x is then shifted into it**: it keeps the last L.

    It has no backward kernel. Under `torch.compile` the `pytorch` backend serves it, so that the compiler sees the
    write.

    Args:
        x: `[B,C,T]`, in any float dtype.
        conv_state: `[B,C,L]` with L >= W - 1, the tokens before x, oldest first.
        weight, bias, activation: `[C,W]`, `[C]` and a name, as in `causal_conv1d`.

    Returns:
        `[B,C,T]` in x's dtype.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape.

    Example:
        >>> state = torch.tensor([[[1.0, 2.0, 3.0]]])
        >>> ops.causal_conv1d_update(torch.tensor([[[4.0]]]), state, torch.ones(1, 4)), state
        (tensor([[[10.]]]), tensor([[[2., 3., 4.]]]))
    """
    _check_tokens(x)
    check_filter(x, weight, bias, activation)
    _check_state("conv_state", conv_state, x, weight)
    check_writable("conv_state", conv_state)
    mark_written(conv_state)
    return _UPDATE(backend, (x, conv_state, weight, bias), {"activation": activation})


def _check_tokens(x: Tensor) -> None:
    check_tensor("x", x)
    check_shape("x", x, "B", "C", "T")


def check_filter(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> None:
    check_tensor("weight", weight, beside=x)
    check_shape("weight", weight, x.shape[1], "W")
    if weight.shape[1] == 0:
        raise ValueError("weight: expected at least one column, got none")
    if bias is not None:
        check_tensor("bias", bias, beside=x)
        check_shape("bias", bias, x.shape[1])
    if activation is not None:
        check_activation(activation)


def _check_state(name: str, state: Tensor, x: Tensor, weight: Tensor) -> None:
    check_tensor(name, state, beside=x)
    check_shape(name, state, *x.shape[:2], "L")
    if state.shape[2] < weight.shape[1] - 1:
        raise ValueError(f"{name}: expected at least W - 1 = {weight.shape[1] - 1} tokens, got {state.shape[2]}")
