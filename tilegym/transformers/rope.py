"""What stands in for each family's function of RoPE, inside its own attention `forward`."""

import torch
from torch import Tensor

from tilegym import ops


def by_halves(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return ops.rope(q, k, cos, sin, rotary_dim=cos.shape[-1])


def by_pairs(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return ops.rope(q, k, cos, sin, rotary_dim=cos.shape[-1], interleaved=True)


def by_doubled_pairs(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The tables have each angle twice in a row."""
    return ops.rope(q, k, cos[..., ::2], sin[..., ::2], rotary_dim=cos.shape[-1], interleaved=True)


def by_pairs_set_apart(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The results have each pair's first feature in their first half."""
    q, k = (x.unflatten(3, (-1, 2)).mT.flatten(3) for x in (q, k))
    return by_halves(q, k, cos, sin)


def by_narrow_tables(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return ops.rope(q, k, cos, sin, rotary_dim=q.shape[3])


def by_complex_pairs(q: Tensor, k: Tensor, turns: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = torch.view_as_real(turns).unbind(-1)
    return ops.rope(q, k, cos, sin, rotary_dim=q.shape[3], interleaved=True)


def of_one_tensor(x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Tensor:
    """Its heads are at `unsqueeze_dim`."""
    heads = x.transpose(1, unsqueeze_dim)
    return ops.rope(heads, heads[:, :0], cos, sin, rotary_dim=cos.shape[-1])[0].transpose(1, unsqueeze_dim)


def no_turn(like: Tensor) -> tuple[Tensor, Tensor]:
    """The narrowest tables `[T,2]`, of an angle of 0."""
    return like.new_ones((len(like), 2)), like.new_zeros((len(like), 2))


def scaling_of(module: object) -> str | None:
    """For a rotary module that changes its own frequencies with the length: "dynamic" or "longrope"."""
    kinds = getattr(module, "__dict__", {}).get("rope_type", "")
    kinds = " ".join(kinds.values()) if isinstance(kinds, dict) else kinds
    return next((name for name in ("dynamic", "longrope") if name in kinds), None)
