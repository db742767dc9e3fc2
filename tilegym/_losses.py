"""What the loss ops and their backends agree on: statistics, reductions, and how many logits are held at once."""

import torch
from torch import Tensor

from tilegym._torch_internals import assert_on_device
from tilegym.backend.recording import replayed
from tilegym.backend.tracing import is_traced

# Each chunk of tokens rounds a 16-bit weight gradient once more. Four leave it within twice the error of one rounding.
MAX_ROUNDINGS = 4

IGNORED = -100  # the target that has no log-probability

_SMALL_CHUNK, _LARGE_CHUNK = 2**26, 2**31  # bytes of logits


def empty_statistics(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Room for each row's loss, and `[T,2]`: its top logit, and the log of its sum of weights."""
    tokens = rows.shape[0]
    return rows.new_empty(tokens, dtype=torch.float32), rows.new_empty((tokens, 2), dtype=torch.float32)


def empty_log_probs(rows: Tensor, with_entropy: bool) -> tuple[Tensor, Tensor | None, Tensor]:
    """Room for each row's log-probability, its entropy, and `[T,3]`: the two sums above, and the entropy again."""
    log_probs = rows.new_empty(rows.shape[0], dtype=torch.float32)
    return log_probs, torch.empty_like(log_probs) if with_entropy else None, log_probs.new_empty((rows.shape[0], 3))


def empty_divergences(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Room for each row's divergence, and `[T,5]`: the student's two sums, the teacher's, and KL(student, mixture)."""
    divergences = rows.new_empty(rows.shape[0], dtype=torch.float32)
    return divergences, divergences.new_empty((rows.shape[0], 5))


def reduce_losses(losses: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    """`losses` has an entry per target, which is 0 for an ignored one."""
    if reduction == "none":
        return losses.view(target.shape)
    return losses.sum() if reduction == "sum" else losses.sum() / (target != ignore_index).sum()


def stop_at_wrong_targets(target: Tensor, classes: int, ignore_index: int) -> None:
    """Their gradients would be NaN. Where reading them means a wait, the device asserts, as in torch's own loss."""
    replayed(_check_targets, target, classes, ignore_index)


def _check_targets(target: Tensor, classes: int, ignore_index: int) -> None:
    is_right = (target.clamp(0, classes - 1) == target) | (target == ignore_index)
    if not target.is_cpu or is_traced():
        assert_on_device(is_right.all(), "target: expected classes within the vocabulary, or ignore_index")
    elif not is_right.all().tolist():  # `bool` would show in a profile as a wait, and on the CPU there is none
        got = int(target[~is_right][0])
        raise ValueError(f"target: expected classes from 0 to {classes - 1}, or ignore_index {ignore_index}, got {got}")


def chunk_tokens(tokens: int, weight: Tensor, chunk_size: int | None = None, *, parts: int = 3, step: int = 256) -> int:
    """By default one of `parts` of the tokens, in whole GEMM tiles, as long as their logits take from 64 MiB to 2 GiB.

    Each chunk reads the weight twice and rewrites its gradient, so a fourth part costs 3% of the time.
    """
    if chunk_size is not None:
        return chunk_size
    row_bytes = weight.shape[0] * weight.element_size()
    share = (tokens + parts * step - 1) // (parts * step) * step
    least, most = _SMALL_CHUNK // row_bytes, max(_LARGE_CHUNK // row_bytes, 1)
    if isinstance(share, int):  # torch 2.11 cannot compile `sym_max` of plain numbers
        return min(max(share, least), most)
    return torch.sym_min(torch.sym_max(share, least), most)


def divergence_chunk(tokens: int, weight: Tensor) -> int:
    """Two heads' logits are held, so they are fewer. With under 512 tokens, a product would wait for its weights."""
    return chunk_tokens(tokens, weight, parts=16, step=512)
