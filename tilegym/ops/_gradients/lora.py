"""The thin products of training LoRA. Each op serves all the adapters of one input, which is one launch.

An adapter's matrices stay in their own dtype, often fp32, and are rounded to the activations' as they are read.
`thin` is `[adapters,M,width]`: a matrix for each adapter, padded from its rank to `thin_width`. A mask is dropout's,
in uint8.
"""

from typing import Any

from torch import Tensor

from tilegym._layout import thin_width
from tilegym.backend.training import training_op


@training_op("(Tensor[] wides, Tensor?[] masks, Tensor[] matrices, float[] scales) -> Tensor")
def lora_narrow(wides: list[Tensor], masks: list[Tensor | None], matrices: list[Tensor], scales: list[float]) -> Tensor:
    """`thin[i] = scales[i] * (wides[i] * masks[i]) @ matrices[i].T`."""
    return wides[0].new_empty((len(wides), len(wides[0]), thin_width(matrices)))


@training_op(
    "(Tensor thin, Tensor?[] masks, Tensor[] matrices, Tensor?[] biases, SymInt[] rows, Tensor[] inputs, "
    "Tensor[] weights) -> Tensor[]"
)
def lora_widen(
    thin: Tensor, masks: list[Tensor | None], matrices: list[Tensor], biases: list[Any], rows: list[int], *_: Any
) -> list[Tensor]:
    """`(thin[i] @ matrices[i].T) * masks[i] + inputs[i] @ weights[i].T + biases[i]`, with M rows of the shape `rows`.

    There may be no inputs and weights. With a single bias, which may be None, the one result is the sum over all i.
    """
    return [thin.new_empty((*rows, len(matrix))) for matrix in matrices[: len(biases)]]


@training_op(
    "(Tensor? x, Tensor?[] masks, Tensor shrunk, Tensor[] grads, Tensor grad_shrunk, Tensor[] matrices, bool[] wanted) "
    "-> Tensor?[]"
)
def lora_matrix_gradients(
    x: Tensor | None,
    masks: list[Tensor | None],
    shrunk: Tensor,
    grads: list[Tensor],
    grad_shrunk: Tensor,
    matrices: list[Tensor],
    wanted: list[bool],
) -> list[Tensor | None]:
    """For each adapter in turn, `grad_shrunk[i].T @ (x * masks[i])` and `grads[i].T @ shrunk[i]`."""
    return [matrix.new_empty(matrix.shape) if wants else None for matrix, wants in zip(matrices, wanted, strict=True)]
