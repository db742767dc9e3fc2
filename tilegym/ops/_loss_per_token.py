"""What objectives such as DPO, GRPO and distillation need of a head, for each token, without all its logits."""

from typing import Any

import torch
from torch import Tensor

from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.backend.recording import replayed
from tilegym.ops._buckets import BY_PROJECTION
from tilegym.ops._checks import INDICES, autocast, check_flag, check_like, check_shape, check_tensor, checked_float
from tilegym.ops._gradients.loss_per_token import DIVERGENCE_TRAINING, LOG_PROBS_TRAINING
from tilegym.ops._loss import check_head

_LOG_PROBS = get_op("fused_linear_log_probs")
_DIVERGENCE = get_op("fused_linear_divergence")


def _per_token(hidden: Tensor, *_: Any, return_entropy: bool = False, **__: Any) -> Tensor | tuple[Tensor, Tensor]:
    result = hidden.new_empty(hidden.shape[:-1], dtype=torch.float32)
    return (result, torch.empty_like(result)) if return_entropy else result


@built_in(
    _LOG_PROBS,
    "Tensor hidden, Tensor weight, Tensor target, Tensor? bias, float temperature, float? softcap, bool return_entropy",
    _per_token,
    training=LOG_PROBS_TRAINING,
    buckets=BY_PROJECTION,
)
def fused_linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    return_entropy: bool = False,
    backend: str | None = None,
) -> Any:
    """Each target's log-probability under `softmax((hidden @ weight.T + bias) / temperature)`, a chunk at a time.

    Args:
        hidden: `[...,H]`, in any float dtype.
        weight: `[V,H]` in that dtype, like the bias.
        target: `[...]`, int32 or int64, and not shifted. Where it is -100, the log-probability is 0.
        bias: `[V]`. Without a softcap, a class is ruled out by -inf.
        temperature: a positive float.
        softcap: a logit z counts as `softcap * tanh(z / softcap)`, before the temperature.
        return_entropy: also return each token's entropy in nats, whatever its target. It is differentiable too.

    Returns:
        `[...]` in fp32, or with `return_entropy` a pair of them.

    Raises:
        TypeError, ValueError: for a wrong dtype, device, shape or number. A target out of range is treated as by
            `cross_entropy`.

    Example:
        >>> hidden, weight, target = torch.randn(2, 5, 8), torch.randn(100, 8), torch.randint(100, (2, 5))
        >>> ops.fused_linear_log_probs(hidden, weight, target).sum(1).shape  # of each sequence
        torch.Size([2])
    """
    hidden, weight, bias = autocast(hidden, weight, bias)
    check_head(("hidden", "weight"), hidden, weight, bias)
    check_tensor("target", target, INDICES, beside=hidden)
    check_shape("target", target, *hidden.shape[:-1])
    check_flag("return_entropy", return_entropy)
    options = {
        "temperature": _checked_positive("temperature", temperature),
        "softcap": None if softcap is None else _checked_positive("softcap", softcap),
        "return_entropy": return_entropy,
    }
    return _LOG_PROBS(backend, (hidden, weight, target, bias), options)


@built_in(
    _DIVERGENCE,
    "Tensor student_hidden, Tensor student_weight, Tensor teacher_hidden, Tensor teacher_weight, float beta, "
    "float temperature, float? student_softcap, float? teacher_softcap",
    _per_token,
    training=DIVERGENCE_TRAINING,
    buckets=BY_PROJECTION,
)
def fused_linear_divergence(
    student_hidden: Tensor,
    student_weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    beta: float = 0.5,
    temperature: float = 1.0,
    student_softcap: float | None = None,
    teacher_softcap: float | None = None,
    backend: str | None = None,
) -> Tensor:
    """Each token's divergence between two heads' `softmax(hidden @ weight.T / temperature)`, a chunk at a time.

    Args:
        student_hidden, student_weight: `[...,H]` and `[V,H]`.
        teacher_hidden, teacher_weight: `[...,G]` and `[V,G]`, in the student's dtype. They get no gradients.
        beta: 0 gives KL(teacher‖student), and 1 the reverse. Between them it is
            `beta * KL(teacher‖m) + (1 - beta) * KL(student‖m)`, with `m = beta * teacher + (1 - beta) * student`.
            Towards either end that falls to 0, as that end's KL times the smaller share.
        temperature: a positive float. The result is not multiplied by its square.
        student_softcap, teacher_softcap: a logit z counts as `softcap * tanh(z / softcap)`, before the temperature.

    Returns:
        `[...]` in fp32, in nats.

    Raises:
        TypeError, ValueError: for a wrong dtype, device, shape or number.

    Example:
        >>> student, teacher = (torch.randn(5, 8), torch.randn(100, 8)), (torch.randn(5, 16), torch.randn(100, 16))
        >>> ops.fused_linear_divergence(*student, *teacher, beta=1.0).shape
        torch.Size([5])
    """
    heads = autocast(student_hidden, student_weight, _detached(teacher_hidden), _detached(teacher_weight))
    check_head(("student_hidden", "student_weight"), *heads[:2])
    check_like("teacher_hidden", heads[2], heads[0])
    check_shape("teacher_hidden", teacher_hidden, *student_hidden.shape[:-1], "G")
    check_like("teacher_weight", heads[3], heads[0])
    check_shape("teacher_weight", teacher_weight, student_weight.shape[0], teacher_hidden.shape[-1])
    if not 0 <= checked_float("beta", beta) <= 1:
        raise ValueError(f"beta: expected a float from 0 to 1, got {beta}")
    options = {
        "beta": float(beta),
        "temperature": _checked_positive("temperature", temperature),
        "student_softcap": None if student_softcap is None else _checked_positive("student_softcap", student_softcap),
        "teacher_softcap": None if teacher_softcap is None else _checked_positive("teacher_softcap", teacher_softcap),
    }
    return _DIVERGENCE(backend, heads, options)


def _detached(x: Tensor) -> Tensor:
    return replayed(Tensor.detach, x) if isinstance(x, Tensor) and x.requires_grad else x


def _checked_positive(name: str, value: float) -> float:
    if checked_float(name, value) <= 0:
        raise ValueError(f"{name}: expected a positive float, got {value}")
    return float(value)
