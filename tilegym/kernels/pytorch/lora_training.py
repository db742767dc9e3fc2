"""The thin products of training LoRA, for where cuTile does not run."""

from torch import Tensor

from tilegym._layout import thin_width
from tilegym.backend.implementation import REFERENCE
from tilegym.backend.training import get_training_op


def _masked(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x * mask


def lora_narrow(wides: list[Tensor], masks: list[Tensor | None], matrices: list[Tensor], scales: list[float]) -> Tensor:
    thin = wides[0].new_zeros((len(wides), len(wides[0]), thin_width(matrices)))
    for index, (wide, mask, matrix, scale) in enumerate(zip(wides, masks, matrices, scales, strict=True)):
        thin[index, :, : len(matrix)].addmm_(_masked(wide, mask), matrix.to(wide.dtype).T, alpha=scale)
    return thin


def lora_widen(
    thin: Tensor,
    masks: list[Tensor | None],
    matrices: list[Tensor],
    biases: list[Tensor | None],
    rows: list[int],
    inputs: list[Tensor],
    weights: list[Tensor],
) -> list[Tensor]:
    outs = [thin.new_zeros((*rows, len(matrix))) for matrix in matrices[: len(biases)]]
    for index, (mask, matrix) in enumerate(zip(masks, matrices, strict=True)):
        out = outs[index % len(outs)].flatten(0, -2)
        factors = thin[index, :, : matrix.shape[1]], matrix.to(thin.dtype).T
        if mask is None:
            out.addmm_(*factors)
        else:
            out.addcmul_(factors[0] @ factors[1], mask)
    for index, (x, weight) in enumerate(zip(inputs, weights, strict=True)):
        outs[index % len(outs)].flatten(0, -2).addmm_(x, weight.T)
    return [out if bias is None else out.add_(bias) for out, bias in zip(outs, biases, strict=True)]


def lora_matrix_gradients(
    x: Tensor,
    masks: list[Tensor | None],
    shrunk: Tensor,
    grads: list[Tensor],
    grad_shrunk: Tensor,
    matrices: list[Tensor],
    wanted: list[bool],
) -> list[Tensor | None]:
    found: list[Tensor | None] = []
    for index, (down, up) in enumerate(zip(matrices[::2], matrices[1::2], strict=True)):
        own, grad_own = shrunk[index, :, : len(down)], grad_shrunk[index, :, : len(down)]
        found.append((grad_own.T @ _masked(x, masks[index])).to(down.dtype) if wanted[2 * index] else None)
        found.append((grads[index].T @ own).to(up.dtype) if wanted[2 * index + 1] else None)
    return found


for _launcher in (lora_narrow, lora_widen, lora_matrix_gradients):
    get_training_op(_launcher.__name__).launchers[REFERENCE] = _launcher
