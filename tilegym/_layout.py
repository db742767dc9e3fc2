"""How kernels lay out their results. torch.compile is promised the same strides, so both ask here."""

from torch import Tensor


def empty_heads_like(x: Tensor, features: int) -> Tensor:
    """An uninitialised `[B,H,S,features]` tensor that keeps `x`'s order of heads and tokens in memory.

    Models hand over `[B,S,H,D]` projections as transposed views, and transpose the result back.
    """
    batch, heads, tokens, _ = x.shape
    if x.stride(1) < x.stride(2):
        return x.new_empty((batch, tokens, heads, features)).transpose(1, 2)
    return x.new_empty((batch, heads, tokens, features))
