"""Cross entropy, on logits and fused with the projection that makes them."""

from typing import Any

import torch
from torch import Tensor

from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.ops._buckets import BY_PROJECTION, BY_ROWS
from tilegym.ops._checks import (
    INDICES,
    autocast,
    check_choice,
    check_has_features,
    check_int,
    check_like,
    check_shape,
    check_tensor,
    checked_float,
    checked_softcap,
)
from tilegym.ops._gradients.loss import CROSS_ENTROPY_TRAINING, FUSED_LINEAR_CROSS_ENTROPY_TRAINING

_CROSS_ENTROPY = get_op("cross_entropy")
_LINEAR_CROSS_ENTROPY = get_op("fused_linear_cross_entropy")

_REDUCTIONS = ("mean", "sum", "none")


def _loss(target: Tensor, reduction: str) -> Tensor:
    return target.new_empty(target.shape if reduction == "none" else (), dtype=torch.float32)


@built_in(
    _CROSS_ENTROPY,
    "Tensor logits, Tensor target, SymInt ignore_index, str reduction, float? softcap, float label_smoothing",
    lambda logits, target, *, reduction, **_: _loss(target, reduction),
    training=CROSS_ENTROPY_TRAINING,
    buckets=BY_ROWS,
)
def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    softcap: float | None = None,
    label_smoothing: float = 0.0,
    backend: str | None = None,
) -> Tensor:
    """The cross entropy of logits, with the classes last, against class numbers.

    Args:
        logits: `[...,V]`, in any float dtype.
        target: `[...]`, int32 or int64, and not shifted. One out of range stops a call that needs gradients, on a GPU
            by a device-side assert, as in torch. In other calls its loss is NaN, or on the CPU it raises.
        ignore_index: a target that adds exactly nothing to the loss or a gradient, whatever the loss is scaled by.
        reduction: "mean" (over the targets that are not ignored; NaN if there are none), "sum" or "none".
        softcap: a logit z counts as `softcap * tanh(z / softcap)`.
        label_smoothing: from 0 to 1, the share of each target that is spread over all classes.

    Returns:
        An fp32 scalar, or with "none" `[...]`.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or an option is out of range.

    Example:
        >>> ops.cross_entropy(torch.zeros(2, 4), torch.tensor([3, -100]), reduction="none")  # log(4), and ignored
        tensor([1.3863, 0.0000])
    """
    check_tensor("logits", logits)
    check_has_features("logits", logits)
    _check_classes("logits", logits.shape[-1])
    options = _checked_options(logits, target, ignore_index, reduction, softcap, label_smoothing)
    return _CROSS_ENTROPY(backend, (logits, target), {"ignore_index": ignore_index, "reduction": reduction, **options})


@built_in(
    _LINEAR_CROSS_ENTROPY,
    "Tensor hidden_states, Tensor weight, Tensor target, Tensor? bias, SymInt ignore_index, SymInt? chunk_size, "
    "str reduction, float? softcap, float label_smoothing",
    lambda x, weight, target, bias, ignore_index, chunk_size, reduction, **_: _loss(target, reduction),
    training=FUSED_LINEAR_CROSS_ENTROPY_TRAINING,
    buckets=BY_PROJECTION,
)
def fused_linear_cross_entropy(
    hidden_states: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    chunk_size: int | None = None,
    reduction: str = "mean",
    *,
    softcap: float | None = None,
    label_smoothing: float = 0.0,
    backend: str | None = None,
) -> Tensor:
    """`cross_entropy(hidden_states @ weight.T + bias, target)`, without ever holding all the logits.

    Args:
        hidden_states: `[...,H]`, in any float dtype.
        weight, bias: `[V,H]` and `[V]`, in that dtype.
        target: `[...]`, int32 or int64, and not shifted.
        ignore_index: as in `cross_entropy`, and so are `reduction`, `softcap` and `label_smoothing`.
        chunk_size: how many tokens' logits are held at a time. By default a third of the tokens, kept between 64 MiB
            and 2 GiB of logits.

    Returns:
        An fp32 scalar, or with `reduction="none"` `[...]`.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or an option is out of range.

    Example:
        >>> hidden, weight = torch.randn(2, 5, 8), torch.zeros(100, 8, requires_grad=True)
        >>> loss = ops.fused_linear_cross_entropy(hidden, weight, torch.randint(100, (2, 5)))
        >>> loss.backward()
        >>> round(loss.exp().item()), weight.grad.shape
        (100, torch.Size([100, 8]))
    """
    hidden_states, weight, bias = autocast(hidden_states, weight, bias)
    check_head(("hidden_states", "weight"), hidden_states, weight, bias)
    if chunk_size is not None:
        check_int("chunk_size", chunk_size, 1)
    options = _checked_options(hidden_states, target, ignore_index, reduction, softcap, label_smoothing)
    args = (hidden_states, weight, target, bias, ignore_index, chunk_size, reduction)
    return _LINEAR_CROSS_ENTROPY(backend, args, options)


def check_head(names: tuple[str, str], hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
    check_tensor(names[0], hidden)
    check_has_features(names[0], hidden)
    check_like(names[1], weight, hidden)
    check_shape(names[1], weight, "V", hidden.shape[-1])
    _check_classes(names[1], weight.shape[0])
    if bias is not None:
        check_like("bias", bias, hidden)
        check_shape("bias", bias, weight.shape[0])


def _check_classes(name: str, count: int) -> None:
    if not 0 < count < 2**31:
        raise ValueError(f"{name}: expected from 1 to 2^31 - 1 classes, got {count}")


def _checked_options(
    rows: Tensor, target: Tensor, ignore_index: int, reduction: str, softcap: float | None, label_smoothing: float
) -> dict[str, Any]:
    check_tensor("target", target, INDICES, beside=rows)
    check_shape("target", target, *rows.shape[:-1])
    check_int("ignore_index", ignore_index, -(2**31), 2**31 - 1)
    check_choice("reduction", reduction, _REDUCTIONS)
    label_smoothing = checked_float("label_smoothing", label_smoothing, 0.0)
    if label_smoothing > 1:
        raise ValueError(f"label_smoothing: expected a float from 0 to 1, got {label_smoothing}")
    return {"softcap": checked_softcap(softcap), "label_smoothing": label_smoothing}
