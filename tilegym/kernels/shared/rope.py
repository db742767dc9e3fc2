"""RoPE and its gradient, which is the opposite rotation."""

from collections.abc import Callable

from torch import Tensor

from tilegym._layout import empty_heads_like, heads_in_rows
from tilegym.kernels.registration import KernelBackend


def register(backend: KernelBackend, launch: Callable[..., None]) -> None:
    def rotate(
        q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, rotary_dim: int | None, interleaved: bool, backwards: bool
    ) -> tuple[Tensor, Tensor]:
        q_out, k_out = empty_heads_like(q, q.shape[3]), empty_heads_like(k, q.shape[3])
        launch(q, k, cos, sin, q_out, k_out, _pairs(cos, rotary_dim), interleaved, backwards)
        return q_out, k_out

    @backend.implements("rope")
    def rope(
        q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, rotary_dim: int | None, interleaved: bool
    ) -> tuple[Tensor, Tensor]:
        return rotate(q, k, cos, sin, rotary_dim, interleaved, False)

    @backend.implements_training_op
    def rope_backward(
        grad_q: Tensor | None,
        grad_k: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        rotary_dim: int | None,
        interleaved: bool,
    ) -> tuple[Tensor | None, Tensor | None]:
        present = grad_k if grad_q is None else grad_q
        if present is None:
            return None, None
        q, k = (present[:, :0] if grad is None else grad for grad in (grad_q, grad_k))
        q, k = rotate(q, k, cos, sin, rotary_dim, interleaved, True)
        return None if grad_q is None else q, None if grad_k is None else k

    @backend.implements_training_op
    def joined_rope_backward(
        grad_q: Tensor, grad_k: Tensor, cos: Tensor, sin: Tensor, rotary_dim: int | None, interleaved: bool, width: int
    ) -> Tensor:
        rows = grad_q.new_empty((grad_q.shape[0], grad_q.shape[2], width))
        outs = heads_in_rows(rows, grad_q, grad_k)
        launch(grad_q, grad_k, cos, sin, *outs, _pairs(cos, rotary_dim), interleaved, True)
        return rows


def _pairs(cos: Tensor, rotary_dim: int | None) -> int:
    return (cos.shape[2] if rotary_dim is None else rotary_dim) // 2
