"""The causal convolution for one new token per sequence, on a pool of states."""

from torch import Tensor

from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.ops._causal_conv import check_filter
from tilegym.ops._checks import check_like, check_shape, check_slots, check_tensor, check_writable
from tilegym.ops._out import mark_written

_CONV_STEP = get_op("causal_conv1d_step")


@built_in(
    _CONV_STEP,
    "Tensor x, Tensor(a!) states, Tensor sources, Tensor targets, Tensor weight, Tensor? bias, str? activation, "
    "Tensor? in_gate, Tensor? out_gate",
    lambda x, *_, **__: x.new_empty(x.shape),
)
def causal_conv1d_step(
    x: Tensor,
    states: Tensor,
    sources: Tensor,
    targets: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    in_gate: Tensor | None = None,
    out_gate: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Shift one new token per row into its state, **write that state**, and convolve it with `weight`.

    The slots are read on the device, so it replays in a CUDA graph. It has no backward kernel. Under `torch.compile`
    the `pytorch` backend serves it, so that the compiler sees the write.

    Args:
        x: `[B,C]`, in any float dtype.
        states: `[S,C,W]` in x's dtype. A slot holds a sequence's last W inputs, oldest first.
        sources: `[B]`, int32 or int64: the slot that each row reads. One out of range, such as -1, gives zeros. Several
            rows may share a source.
        targets: `[B]`: the slot that each row writes. One out of range writes nothing. No other row may read or write a
            row's target, but the row itself may read it.
        weight: `[C,W]`; its last column meets the new token.
        bias: `[C]`.
        activation: None, "silu", "gelu" or "gelu_tanh".
        in_gate: `[B,C]` in x's dtype, like `out_gate`. With it the new input is `x * in_gate`, rounded to that dtype.

    Returns:
        `activation(convolution + bias) * out_gate`, `[B,C]` in x's dtype.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape.

    Example:
        >>> x, states, slots = torch.ones(2, 8), torch.zeros(5, 8, 4), torch.tensor([3, 0])
        >>> ops.causal_conv1d_step(x, states, slots, slots, torch.ones(8, 4)).shape, states[3, 0]
        (torch.Size([2, 8]), tensor([0., 0., 0., 1.]))
    """
    check_tensor("x", x)
    check_shape("x", x, "B", "C")
    check_filter(x, weight, bias, activation)
    check_like("states", states, x)
    check_shape("states", states, "S", *weight.shape)
    check_writable("states", states)
    check_slots(sources, targets, x)
    gates = {"in_gate": in_gate, "out_gate": out_gate}
    for name, gate in gates.items():
        if gate is not None:
            check_like(name, gate, x)
            check_shape(name, gate, *x.shape)
    mark_written(states)
    return _CONV_STEP(backend, (x, states, sources, targets, weight, bias), {"activation": activation, **gates})
