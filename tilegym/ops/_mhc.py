"""Manifold-constrained hyper-connections (mHC): a residual of n streams, which each layer mixes.

A token's coefficients are a row of 2n + n^2: n that weigh the streams into the layer (pre), n that weigh its output
into each stream (post), and an n x n matrix, row by row, that mixes the streams (residual).
"""

from typing import Any

import torch
from torch import Tensor

from tilegym.backend.dispatcher import built_in
from tilegym.backend.implementation import needs_gradient
from tilegym.backend.op import get_op
from tilegym.backend.tracing import is_traced
from tilegym.ops._checks import (
    autocast,
    check_flag,
    check_int,
    check_shape,
    check_tensor,
    check_variants,
    check_writable,
    checked_float,
    format_shape,
)
from tilegym.ops._gradients.mhc import COEFFICIENTS_TRAINING, RESIDUAL_TRAINING, SINKHORN_TRAINING
from tilegym.ops._out import written_to

_GEMM_RMS_SCALE = get_op("mhc_gemm_rms_scale")
_SINKHORN = get_op("mhc_sinkhorn")
_APPLY_RESIDUAL = get_op("mhc_apply_residual")


def _coefficients_and_rms(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    bias = rest[-1]
    return bias.new_empty((x.shape[0], bias.shape[0])), x.new_empty((x.shape[0], 1), dtype=torch.float32)


@built_in(
    _GEMM_RMS_SCALE,
    "Tensor x, Tensor w, int n, Tensor alpha_pre, Tensor alpha_post, Tensor alpha_res, Tensor bias",
    _coefficients_and_rms,
    training=COEFFICIENTS_TRAINING,
)
def mhc_gemm_rms_scale(
    x: Tensor,
    w: Tensor,
    n: int,
    alpha_pre: float | Tensor,
    alpha_post: float | Tensor,
    alpha_res: float | Tensor,
    bias: Tensor,
    *,
    backend: str | None = None,
    **variant: Any,
) -> tuple[Tensor, Tensor]:
    """Each token's coefficients y for mixing its n streams, and the streams' RMS r.

    With `r = sqrt(mean(x ** 2))` and `z = alpha * (x @ w) / r + bias`, y is `sigmoid(z)` for pre, `2 * sigmoid(z)` for
    post and z for the residual matrix. There is no eps; a row of zeros has `z = bias`.

    Args:
        x: `[M,K]`, in any float dtype.
        w: `[K,2n+n^2]`. If it has another dtype than x, they are multiplied as two fp32 matrices would be.
        alpha_pre, alpha_post, alpha_res: each a float, or a tensor of one element on x's device, which can be trained.
        bias: `[2n+n^2]`, in any float dtype.

    Returns:
        y, `[M,2n+n^2]` in the bias's dtype; and r, fp32 `[M,1]`.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape.

    Example:
        >>> y, r = ops.mhc_gemm_rms_scale(torch.ones(1, 8), torch.zeros(8, 8), 2, 1.0, 1.0, 1.0, torch.zeros(8))
        >>> y.tolist(), r
        ([[0.5, 0.5, 1.0, 1.0, 0.0, 0.0, 0.0, 0.0]], tensor([[1.]]))
    """
    check_variants("mhc_gemm_rms_scale", variant)
    x, w = autocast(x, w)
    check_tensor("x", x)
    check_shape("x", x, "M", "K")
    if x.shape[1] == 0:
        raise ValueError("x: expected at least one feature, got 0")
    width = _checked_width(n)
    check_tensor("w", w, beside=x)
    check_shape("w", w, x.shape[1], width)
    check_tensor("bias", bias, beside=x)
    check_shape("bias", bias, width)
    named = (("alpha_pre", alpha_pre), ("alpha_post", alpha_post), ("alpha_res", alpha_res))
    alphas = [_checked_alpha(name, alpha, x) for name, alpha in named]
    if is_traced() or any(isinstance(alpha, Tensor) for alpha in alphas):  # a schema has no type for "float or tensor"
        wide = torch.promote_types(x.dtype, torch.float32)
        alphas = [alpha if isinstance(alpha, Tensor) else x.new_full((1,), alpha, dtype=wide) for alpha in alphas]
    return _GEMM_RMS_SCALE(backend, (x, w, n, *alphas, bias), {})


@built_in(
    _SINKHORN, "Tensor y, int n, bool inplace", lambda y, n, inplace: y.new_empty(y.shape), training=SINKHORN_TRAINING
)
def mhc_sinkhorn(y: Tensor, n: int, *, inplace: bool = True, backend: str | None = None) -> Tensor:
    """Make each residual matrix in y doubly stochastic. It **overwrites y**, unless `inplace` is false.

    The matrix is exponentiated, and then 20 times divided by its row sums and by its column sums. The first round works
    on logarithms, so entries whose exponentials would leave fp32 still give the right result. The gradient is that of
    those 20 rounds, and not of their limit. It trains in place too.

    Args:
        y: `[M,2n+n^2]`, in any float dtype.
        n: the number of streams. The kernels take up to 64.

    Returns:
        y, or a new tensor like it.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape.

    Example:
        >>> ops.mhc_sinkhorn(torch.zeros(1, 8), 2)[0, 4:]
        tensor([0.5000, 0.5000, 0.5000, 0.5000])
    """
    check_tensor("y", y)
    check_shape("y", y, "M", _checked_width(n))
    check_flag("inplace", inplace)
    if not inplace:
        return _SINKHORN(backend, (y, n), {"inplace": False})
    check_writable("y", y)
    if is_traced() or needs_gradient(y):  # neither a tracer nor autograd would see a kernel write
        return y.copy_(_SINKHORN(backend, (y.clone(), n), {"inplace": False}))  # the backward pass reads the clone
    return written_to(y, _SINKHORN(backend, (y, n), {"inplace": True}))


@built_in(
    _APPLY_RESIDUAL,
    "Tensor x, Tensor f_out, Tensor y, int n",
    lambda x, *_: x.new_empty(x.shape),
    training=RESIDUAL_TRAINING,
)
def mhc_apply_residual(x: Tensor, f_out: Tensor, y: Tensor, n: int, *, backend: str | None = None) -> Tensor:
    """The next streams: `residual @ x + post * f_out` for each token.

    Args:
        x: the streams, `[M,n*C]`, in any float dtype.
        f_out: the layer's output, `[M,C]`, in any float dtype.
        y: the coefficients, `[M,2n+n^2]`, in any float dtype.
        n: the number of streams. The kernels take up to 64.

    Returns:
        `[M,n*C]` in x's dtype.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape.

    Example:
        >>> y = torch.tensor([[0.0, 0.0, 1.0, 2.0, 0.0, 1.0, 1.0, 0.0]])  # the matrix swaps the streams
        >>> ops.mhc_apply_residual(torch.tensor([[1.0, 2.0]]), torch.tensor([[10.0]]), y, 2)
        tensor([[12., 21.]])
    """
    check_tensor("x", x)
    width = _checked_width(n)
    if x.ndim != 2 or x.shape[1] % n:
        raise ValueError(f"x: expected shape [M, {n} * C], got {format_shape(x.shape)}")
    check_tensor("f_out", f_out, beside=x)
    check_shape("f_out", f_out, x.shape[0], x.shape[1] // n)
    check_tensor("y", y, beside=x)
    check_shape("y", y, x.shape[0], width)
    return _APPLY_RESIDUAL(backend, (x, f_out, y, n), {})


def _checked_width(n: int) -> int:
    check_int("n", n, 1)
    return 2 * n + n * n


def _checked_alpha(name: str, alpha: float | Tensor, x: Tensor) -> float | Tensor:
    if not isinstance(alpha, Tensor):
        return checked_float(name, alpha)
    check_tensor(name, alpha, beside=x)
    if alpha.ndim == 0:
        return alpha[None]
    check_shape(name, alpha, 1)
    return alpha
