"""Five functions of `torch.nn.functional`. Each gives a kernel the calls that one serves, and torch all the others.

Wrong calls are among the others, so the errors are torch's own.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Bound now, so that a program may put these five in the place of torch's.
from torch.nn.functional import cross_entropy as torch_cross_entropy
from torch.nn.functional import layer_norm as torch_layer_norm
from torch.nn.functional import rms_norm as torch_rms_norm
from torch.nn.functional import softmax as torch_softmax

from tilegym._context_parallel import is_context_parallel
from tilegym._losses import stop_at_wrong_targets
from tilegym._sdpa import without_cudnn_backward
from tilegym._torch_internals import builtin_sdpa, has_autocast_rule, is_traced, is_transformed
from tilegym.backend.implementation import PLAIN_TENSORS, REFERENCE, needs_gradient
from tilegym.backend.op import registry
from tilegym.backend.plans import planned
from tilegym.backend.selector import load_built_in_backends
from tilegym.backend.tracing import run_while_tracing
from tilegym.ops._checks import autocast

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_RMS_EPS = torch.finfo(torch.float32).eps  # torch's default is that of the dtype in which it sums


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, on `ops.attention`.

    Args:
        query: `[...,Hq,L,E]`. `key` is `[...,H,S,E]` and `value` is `[...,H,S,Ev]`.
        attn_mask: broadcasts to `[...,Hq,L,S]`: true where a key takes part, or floats to add to the scores.
        dropout_p: the share of the weights to drop, also in evaluation. Above 0, torch serves the call.
        is_causal: query i sees keys 0 to i. That aligns top-left, unlike `ops.attention`'s `causal`.
        scale: multiplies the scores; by default `E ** -0.5`.
        enable_gqa: H may be any divisor of Hq.

    Returns:
        `[...,Hq,L,Ev]` in query's dtype, after any cast by autocast.

    Raises:
        Exception: what torch's function raises for the same arguments.

    Example:
        >>> q, k, v = torch.randn(3, 2, 8, 128, 64)
        >>> out = tilegym.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    """
    options = {"attn_mask": attn_mask, "dropout_p": dropout_p, "is_causal": is_causal, "scale": scale}
    if is_context_parallel():  # which has replaced torch's function
        return without_cudnn_backward(
            F.scaled_dot_product_attention, query, key, value, **options, enable_gqa=enable_gqa
        )
    if key is None or value is None or not _are_plain(query, key, value, attn_mask):
        return builtin_sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    has_flags = isinstance(is_causal, bool) and isinstance(enable_gqa, bool)
    has_scale = scale is None or (_is_within(scale, 0, math.inf) and scale > 0)
    if has_flags and has_scale and _is_within(dropout_p, 0, 0) and _allows_flash():
        q, k, v, mask = autocast(query, key, value, attn_mask)
        if (out := _attention(q, k, v, mask, is_causal, scale, enable_gqa)) is not None:
            return out
    return without_cudnn_backward(builtin_sdpa, query, key, value, **options, enable_gqa=enable_gqa)


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """`torch.nn.functional.rms_norm`, on `ops.rms_norm`.

    Args:
        input: `[..., *normalized_shape]`. The mean square is over those last dims.
        weight: has `normalized_shape`.
        eps: is added to the mean square; by default float32's epsilon, or float64's for such an input.

    Returns:
        A tensor of input's shape and dtype, or in fp32 where autocast makes torch's so.

    Raises:
        Exception: what torch's function raises for the same arguments.

    Example:
        >>> out = tilegym.nn.functional.rms_norm(torch.randn(4, 512), [512], torch.ones(512), 1e-6)
    """
    epsilon = _RMS_EPS if eps is None else eps
    if _can_normalize(input, normalized_shape, epsilon, weight):
        x = input.float() if _autocasts("rms_norm", input) else input
        if (out := _on_a_kernel("rms_norm", x, tuple(normalized_shape), weight, float(epsilon), None)) is not None:
            return out
    return torch_rms_norm(input, normalized_shape, weight, eps)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.layer_norm`, on `ops.layer_norm`.

    Args:
        input: `[..., *normalized_shape]`. The mean and the variance are over those last dims.
        weight: has `normalized_shape`, as `bias` does.
        eps: is added to the variance.

    Returns:
        A tensor of input's shape and dtype, or in fp32 where autocast makes torch's so.

    Raises:
        Exception: what torch's function raises for the same arguments.

    Example:
        >>> out = tilegym.nn.functional.layer_norm(torch.randn(4, 512), [512], torch.ones(512), torch.zeros(512))
    """
    if _can_normalize(input, normalized_shape, eps, weight, bias):
        widens = _autocasts("layer_norm", input)
        # Which mixes of dtypes torch takes depends on the device.
        if widens or all(x is None or x.dtype == input.dtype for x in (weight, bias)):
            x, start = input.float() if widens else input, input.ndim - len(normalized_shape)
            if (out := _on_a_kernel("layer_norm", x, start, x.ndim, weight, bias, float(eps), 0.0)) is not None:
                return out
    return torch_layer_norm(input, normalized_shape, weight, bias, eps)


def softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.nn.functional.softmax`, on `ops.softmax`.

    Args:
        input: of any shape.
        dim: the dim that sums to 1. None is deprecated in torch, which then serves the call and warns.
        _stacklevel: torch's, for that warning.
        dtype: input is cast to it first. torch serves such a call, as it can cast within its kernel.

    Returns:
        A tensor of input's shape, in `dtype` or input's, or in fp32 where autocast makes torch's so.

    Raises:
        Exception: what torch's function raises for the same arguments.

    Example:
        >>> weights = tilegym.nn.functional.softmax(torch.randn(4, 50257), dim=-1)
    """
    if _are_plain(input) and input.dtype in _FLOATS and type(dim) is int and -input.ndim <= dim < input.ndim:
        wanted = torch.float32 if dtype is None and _autocasts("softmax.int", input) else dtype
        if wanted in (None, input.dtype) and (out := _on_a_kernel("softmax", input, dim=dim)) is not None:
            return out
    return torch_softmax(input, dim, _stacklevel + 1, dtype)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`, on `ops.cross_entropy`.

    Args:
        input: the logits, `[C]`, `[N,C]` or `[N,C,...]`. The classes come second, unlike in `ops.cross_entropy`.
        target: int64 class numbers in input's shape less C; or probabilities in input's shape, which torch serves.
        weight: `[C]`, each class's share of the loss. torch serves such a call.
        size_average: with `reduce`, torch's deprecated spelling of `reduction`.
        ignore_index: a target that adds nothing to the loss, and does not count in its mean.
        reduction: "mean", "sum" or "none".
        label_smoothing: from 0 to 1, the share of each target that is spread over all classes.

    Returns:
        A scalar, or with "none" a loss for each target. It has input's dtype, or under autocast fp32.

    Raises:
        Exception: what torch's function raises for the same arguments.

    Example:
        >>> loss = tilegym.nn.functional.cross_entropy(torch.randn(4, 50257), torch.tensor([7, 11, -100, 2]))
    """
    has_options = (
        weight is None
        and size_average is None
        and reduce is None
        and type(ignore_index) is int
        and -(2**31) <= ignore_index < 2**31
        and reduction in ("mean", "sum", "none")
        and _is_within(label_smoothing, 0, 1)
    )
    if has_options and _are_plain(input, target) and target is not None and input.dtype in _FLOATS and input.ndim:
        logits = input.movedim(1, -1) if input.ndim > 2 else input
        if (
            target.dtype == torch.int64
            and target.shape == logits.shape[:-1]
            and not _has_wrong_targets(target, logits.shape[-1], ignore_index)
        ):
            options = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": float(label_smoothing)}
            if (loss := _on_a_kernel("cross_entropy", logits, target, **options)) is not None:
                if not needs_gradient(input):  # the op would only give NaN, where torch stops
                    stop_at_wrong_targets(target, logits.shape[-1], ignore_index)
                return loss if _autocasts("nll_loss", input) else loss.to(input.dtype)
    return torch_cross_entropy(input, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None, enable_gqa: bool
) -> Tensor | None:
    rank = q.ndim
    if not (2 <= rank <= 4 and k.ndim == v.ndim == rank and q.dtype in _FLOATS and k.dtype == v.dtype == q.dtype):
        return None
    if rank < 4:
        q, k, v = _with_four_dims(q), _with_four_dims(k), _with_four_dims(v)
    (batch, heads, queries, features), (_, kv_heads, keys, _) = q.shape, k.shape
    if k.shape[0] != batch or k.shape[3] != features or v.shape[:3] != k.shape[:3]:
        return None
    if (enable_gqa and rank == 2) or not (heads % kv_heads == 0 if enable_gqa else kv_heads in (1, heads)):
        return None
    options: dict[str, Any] = {"causal": is_causal, "scale": None if scale is None else float(scale)}
    if is_causal and queries != keys:
        options["q_offset"] = 0
    if mask is not None:
        # torch takes a mask with `is_causal`, and one of another float dtype, on some of its kernels only.
        if is_causal or not 2 <= mask.ndim <= rank or mask.dtype not in (torch.bool, q.dtype):
            return None
        mask = _with_four_dims(mask)
        if any(
            size != 1 and size != full for size, full in zip(mask.shape, (batch, heads, queries, keys), strict=True)
        ):
            return None
        if mask.dtype != torch.bool:
            options["bias"] = mask
        elif mask.shape[1] == mask.shape[2] == 1:  # padding, whose tiles the kernels skip
            options["key_mask"] = mask[:, 0, 0].expand(batch, keys)
        else:
            options["bias"] = torch.where(mask, q.new_zeros(()), -math.inf)
    out = _on_a_kernel("attention", q, k, v, **options)
    return out if out is None or rank == 4 else out.view(out.shape[-rank:])


@planned
def _on_a_kernel(name: str, /, *args: Any, **options: Any) -> Tensor | None:
    """The op's result, or None where it would run its reference: torch's own function is then exact, and faster."""
    load_built_in_backends()
    op = registry[name]
    if op.choose(None, args, {**op.declared.option_defaults, **options}).backend == REFERENCE:
        return None
    assert op.function is not None
    return op.function(*args, **options)


def _are_plain(first: Tensor, *others: Tensor | None) -> bool:
    """Dense, not empty, on one device, and of no subclass, which may have its own meaning for torch's function."""
    for x in (first, *(x for x in others if x is not None)):
        if type(x) not in PLAIN_TENSORS or x.layout is not torch.strided or x.is_nested:
            return False
        if x.device != first.device or x.numel() == 0:
            return False
    return True


def _can_normalize(x: Tensor, shape: Sequence[int], eps: float, *parameters: Tensor | None) -> bool:
    if not (_are_plain(x, *parameters) and x.dtype in _FLOATS and _is_within(eps, 0, math.inf)):
        return False
    if not (isinstance(shape, (tuple, list)) and shape and all(type(size) in (int, torch.SymInt) for size in shape)):
        return False
    sizes = x.shape[-len(shape) :]
    return sizes == tuple(shape) and all(p is None or (p.dtype in _FLOATS and p.shape == sizes) for p in parameters)


def _has_wrong_targets(target: Tensor, classes: int, ignore_index: int) -> bool:
    """As far as can be told with no wait for a device. There, a wrong target is a device-side assert, as in torch."""
    if not target.is_cpu or is_traced() or is_transformed():
        return False
    return bool((((target < 0) | (target >= classes)) & (target != ignore_index)).any())


def _is_within(number: float, least: float, most: float) -> bool:
    return type(number) in (float, int) and least <= number <= most and number < math.inf


def _with_four_dims(x: Tensor) -> Tensor:
    return x[(None,) * (4 - x.ndim)]


def _autocasts(aten_op: str, x: Tensor) -> bool:
    device = x.device.type
    return _has_autocast_rule(aten_op, device) and torch.is_autocast_enabled(device)


@run_while_tracing
def _has_autocast_rule(aten_op: str, device: str) -> bool:
    return has_autocast_rule(aten_op, device)


@run_while_tracing
def _allows_flash() -> bool:
    """Ours is a flash kernel. `sdpa_kernel(MATH)` is how torch's users ask for a second derivative."""
    return torch.backends.cuda.flash_sdp_enabled()
