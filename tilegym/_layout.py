"""How kernels lay out their results. torch.compile is promised the same strides, so both ask here."""

import torch
from torch import Tensor

EXPERT_TILE = 128  # the most rows to which a kernel pads an expert's share
NVFP4_GROUP = 16  # elements that share a scale
NVFP4_TILE = (128, 64)  # elements whose scales are stored together
MAX_HEAD_DIM = 512  # wider heads have no attention kernel
SCALE_BLOCK = 128  # the side of a block of float8 weights that share a scale


def empty_heads_like(x: Tensor, features: int) -> Tensor:
    """An uninitialised `[B,H,S,features]` tensor that keeps `x`'s order of heads and tokens in memory.

    Models hand over `[B,S,H,D]` projections as transposed views, and transpose the result back.
    """
    batch, heads, tokens, _ = x.shape
    if x.stride(1) < x.stride(2):
        # Not a transposed view, which autograd would forbid the caller to change in place.
        strides = (tokens * heads * features, features, heads * features, 1)
        return x.new_empty_strided((batch, heads, tokens, features), strides)
    return x.new_empty((batch, heads, tokens, features))


def heads_in_rows(rows: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """The first columns of `[B,S,width]`, as views of the shapes of q and k."""
    counts, features = [q.shape[1], k.shape[1]], q.shape[3]
    heads = rows[..., : sum(counts) * features].unflatten(2, (-1, features)).transpose(1, 2)
    return heads[:, : counts[0]], heads[:, counts[0] :]


def aligned(x: Tensor) -> Tensor:
    """`x`, or a copy if it or its rows start off a 16-byte boundary: cuDNN then gives wrong numbers and no error."""
    if not x.is_cuda or torch.compiler.is_compiling():
        return x
    steps = (x.storage_offset(), *x.stride()[:-1])
    is_aligned = x.stride(-1) == 1 and all(step * x.element_size() % 16 == 0 for step in steps)
    return x if is_aligned else x.clone(memory_format=torch.contiguous_format)


def has_channels_last(x: Tensor) -> bool:
    """Whether `[B,C,T]` is a transposed `[B,T,C]`, as a model's projection is."""
    return x.stride(1) < x.stride(2)


def empty_channels_like(x: Tensor) -> Tensor:
    """An uninitialised `[B,C,T]` tensor that keeps `x`'s order of channels and tokens in memory."""
    return empty_channels_last(x) if has_channels_last(x) else x.new_empty(x.shape)


def empty_channels_last(x: Tensor) -> Tensor:
    """The same as a transposed `[B,T,C]`, whatever `x` is."""
    _, channels, tokens = x.shape
    return x.new_empty_strided(x.shape, (tokens * channels, 1, channels))


def as_one_row(packed: Tensor) -> Tensor:
    """Packed tokens `[T,H,D]` as a batch of one, `[1,H,T,D]`."""
    return packed.transpose(0, 1)[None]


def as_packed(row: Tensor) -> Tensor:
    return row.squeeze(0).transpose(0, 1)


def halved(x: Tensor, dim: int) -> tuple[int, ...]:
    """The shape of each half of `x` along a `dim` that is not negative."""
    return (*x.shape[:dim], x.shape[dim] // 2, *x.shape[dim + 1 :])


def kept_shape(x: Tensor, start_dim: int, end_dim: int) -> tuple[int, ...]:
    """The sizes that a norm over the dims from `start_dim` up to `end_dim` leaves alone."""
    return (*x.shape[:start_dim], *x.shape[end_dim:])


def empty_statistics(x: Tensor, start_dim: int, end_dim: int) -> tuple[Tensor, ...]:
    """Room for that norm's means and inverse deviations."""
    return tuple(x.new_empty(kept_shape(x, start_dim, end_dim), dtype=torch.float32) for _ in range(2))


def empty_if(wanted: bool, like: Tensor | None) -> Tensor | None:
    """Room for a dense gradient, unless its input is frozen or absent."""
    return like.new_empty(like.shape) if wanted and like is not None else None


def is_transposed(weights: Tensor) -> bool:
    """Whether `[E,N,K]` is a transposed `[E,K,N]`, as gpt-oss stores its experts."""
    return weights.stride(1) < weights.stride(2)


def expert_rows(assignments: int, experts: int, tile: int = EXPERT_TILE) -> int:
    """The rows that hold every expert's assignments, each expert's padded to whole tiles.

    Only the device knows the counts, so this leaves room for the worst: every expert's last tile holds a single row.
    Rounding up to 16 tiles keeps the size from changing what a compiler specialises on.
    """
    used = torch.sym_min(experts, assignments)
    return (used + (assignments - used) // tile + 15) // 16 * 16 * tile


def empty_fp8_groups(x: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    """Room for `x` in float8, and for a scale for each group of its last dimension."""
    groups = (x.shape[-1] + group_size - 1) // group_size
    return x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty((*x.shape[:-1], groups), dtype=torch.float32)


def empty_nvfp4(x: Tensor, *_: float) -> tuple[Tensor, Tensor]:
    """Room for the matrix `x` at two elements to a byte, and for the scales of whole tiles."""
    (rows, columns), (height, width) = x.shape, NVFP4_TILE
    tiles = ((rows + height - 1) // height) * ((columns + width - 1) // width)
    packed = x.new_empty((rows, columns // 2), dtype=torch.uint8)
    return packed, packed.new_empty((tiles * (height * width // NVFP4_GROUP),))


def empty_product(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Tensor:
    """Room for `a @ b`, where a true flag swaps its operand's last two dimensions."""
    return a.new_empty((*a.shape[:-2], a.shape[-1 if transpose_a else -2], b.shape[-2 if transpose_b else -1]))


def aligned_sizes(assignments: int, block_size: int, experts: int) -> tuple[int, ...]:
    """The lengths of `moe_align_block_size`'s results."""
    length = assignments + experts * (block_size - 1)
    return length, (length + block_size - 1) // block_size, 1, experts + 1, 1


def span_of(x: Tensor) -> int:
    """How many elements of its storage lie from its first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))


def thin_width(matrices: list[Tensor]) -> int:
    """The highest rank of LoRA's `[rank,K]` matrices, in whole tiles."""
    rank = max(map(len, matrices))
    return next((width for width in (16, 32) if rank <= width), -(-rank // 64) * 64)
