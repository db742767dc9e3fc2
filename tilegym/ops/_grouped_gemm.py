"""Many matrix products at once."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tilegym._layout import empty_product
from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.ops._checks import INDICES, autocast, check_like, check_shape, check_tensor, check_variants
from tilegym.ops._gemm import check_factors, checked_transpose
from tilegym.ops._gradients.gemm import MATMUL_TRAINING
from tilegym.ops._gradients.grouped_gemm import GROUP_GEMM_TRAINING, RAGGED_BMM_TRAINING

_BMM = get_op("bmm")
_GROUP_GEMM = get_op("group_gemm")
_RAGGED_BMM = get_op("ragged_bmm")


def _products(group_A: list[Tensor], group_B: list[Tensor], *, transpose_b: bool) -> list[Tensor]:
    return [empty_product(a, b, False, transpose_b) for a, b in zip(group_A, group_B, strict=True)]


def _ragged_product(a: Tensor, b: Tensor, offsets: Tensor, *, transpose_b: bool) -> Tensor:
    return empty_product(a, b, False, transpose_b)


@built_in(_BMM, "Tensor a, Tensor b, bool transpose_a, bool transpose_b", empty_product, training=MATMUL_TRAINING)
def bmm(
    a: Tensor,
    b: Tensor,
    transpose_a: bool | None = False,
    transpose_b: bool | None = False,
    static_persistent: bool | None = True,
    *,
    backend: str | None = None,
    **variant: Any,
) -> Tensor:
    """The products of two stacks of matrices.

    Args:
        a: `[Q,M,K]`, or `[Q,K,M]` if `transpose_a`; in any float dtype.
        b: `[Q,K,N]`, or `[Q,N,K]` if `transpose_b`; in a's dtype.
        static_persistent: NVIDIA's, with no effect.

    Returns:
        `[Q,M,N]` in a's dtype.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape.

    Example:
        >>> ops.bmm(torch.randn(4, 8, 16), torch.randn(4, 16, 32)).shape
        torch.Size([4, 8, 32])
    """
    check_variants("bmm", variant)
    a, b = autocast(a, b)
    flags = checked_transpose("transpose_a", transpose_a), checked_transpose("transpose_b", transpose_b)
    check_tensor("a", a)
    check_shape("a", a, *("QKM" if flags[0] else "QMK"))
    check_factors("b", b, a, *flags, a.shape[0])
    return _BMM(backend, (a, b, *flags), {})


@built_in(
    _GROUP_GEMM,
    "Tensor[] group_A, Tensor[] group_B, bool transpose_b",
    _products,
    returns_list=True,
    training=GROUP_GEMM_TRAINING,
)
def group_gemm(
    group_A: Sequence[Tensor],
    group_B: Sequence[Tensor],
    static_persistent: bool | None = True,
    *,
    transpose_b: bool = False,
    backend: str | None = None,
    **variant: Any,
) -> list[Tensor]:
    """The product of each pair of matrices, where every pair has its own sizes.

    A launch takes eight products, if their matrices have the same order in memory and the same alignment.

    Args:
        group_A: a list of `[M,K]`, all of one float dtype and on one device.
        group_B: as many `[K,N]`, or `[N,K]` if `transpose_b`, in that dtype.
        static_persistent: NVIDIA's, with no effect.

    Returns:
        A list of `[M,N]` in that dtype.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or the lists are empty or differ
            in length.

    Example:
        >>> ops.group_gemm([torch.ones(1, 2), torch.ones(1, 3)], [torch.ones(2, 2), torch.ones(3, 1)])
        [tensor([[2., 2.]]), tensor([[3.]])]
    """
    check_variants("group_gemm", variant)
    transpose_b = checked_transpose("transpose_b", transpose_b)
    group_A, group_B = _checked_list("group_A", group_A), _checked_list("group_B", group_B)
    if len(group_B) != len(group_A):
        raise ValueError(f"group_B: expected {len(group_A)} matrices, as group_A has, got {len(group_B)}")
    for index, (a, b) in enumerate(zip(group_A, group_B, strict=True)):
        check_tensor(f"group_A[{index}]", a)
        check_like(f"group_A[{index}]", a, group_A[0])
        check_shape(f"group_A[{index}]", a, "M", "K")
        check_factors(f"group_B[{index}]", b, a, False, transpose_b)
    return _GROUP_GEMM(backend, (group_A, group_B), {"transpose_b": transpose_b})


@built_in(
    _RAGGED_BMM, "Tensor a, Tensor b, Tensor offsets, bool transpose_b", _ragged_product, training=RAGGED_BMM_TRAINING
)
def ragged_bmm(
    a: Tensor, b: Tensor, offsets: Tensor, *, transpose_b: bool = False, backend: str | None = None
) -> Tensor:
    """Each group of a's rows, times its own matrix.

    The kernel reads the offsets on the device. The `pytorch` backend waits for them; in a graph it cannot, and
    multiplies all rows by each matrix.

    Args:
        a: `[T,K]`, in any float dtype. A row in no group gives zeros, whatever it holds.
        b: `[G,K,N]`, or `[G,N,K]` if `transpose_b`; in a's dtype. An empty group's matrix gets a zero gradient.
        offsets: `[G+1]`, int32 or int64. Group g has the rows from `offsets[g]` up to `offsets[g + 1]`. Offsets that
            fall or leave the rows raise on the CPU. On a GPU the result is then undefined, but no access is out of
            bounds.

    Returns:
        `[T,N]` in a's dtype.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape.

    Example:
        >>> ops.ragged_bmm(torch.ones(4, 1), torch.tensor([[[2.0]], [[3.0]]]), torch.tensor([0, 1, 3])).T
        tensor([[2., 3., 3., 0.]])
    """
    a, b = autocast(a, b)
    transpose_b = checked_transpose("transpose_b", transpose_b)
    check_tensor("a", a)
    check_shape("a", a, "T", "K")
    check_factors("b", b, a, False, transpose_b, "G")
    check_tensor("offsets", offsets, INDICES, beside=a)
    check_shape("offsets", offsets, b.shape[0] + 1)
    return _RAGGED_BMM(backend, (a, b, offsets), {"transpose_b": transpose_b})


def _checked_list(name: str, matrices: Sequence[Tensor]) -> list[Tensor]:
    if not isinstance(matrices, (list, tuple)):
        raise TypeError(f"{name}: expected a list of tensors, got {type(matrices).__name__}")
    if len(matrices) == 0:
        raise ValueError(f"{name}: expected at least one matrix")
    return list(autocast(*matrices))
