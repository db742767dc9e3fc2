"""The repetition penalty. A block widens a chunk of a row, and then looks through all the ids for those in its chunk.

Each writes only its own chunk, and makes a penalised score from the original, so an id may come any number of times.
"""

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym.configs.cutile import RowTile
from tilegym.configs.cutile import sampling as configs
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.sampling import load_chunk
from tilegym.kernels.cutile.tile_math import across
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.operands import cdiv
from tilegym.kernels.shared.sampling import reciprocal

IDS_AT_ONCE = 512


@Kernel
def sampling_penalty(
    first_block: int,
    tile: ct.Constant[RowTile],
    scores: ct.Array,
    ids: ct.Array,
    out: ct.Array,
    penalty: float,
    inverse: float,
) -> None:
    vocabulary = ct.int32(scores.shape[1])
    row, chunk = divmod(first_block + ct.bid(0), ct.cdiv(vocabulary, tile.columns))
    ct.scatter(out, (row, across(chunk, tile.columns)), load_chunk(scores, row, chunk, tile))
    first, index = chunk * tile.columns, 0
    while index * IDS_AT_ONCE < ids.shape[1]:
        tokens = ct.gather(ids, (row, across(index, IDS_AT_ONCE)), padding_value=-1)
        is_own = (tokens >= first) & (tokens < ct.minimum(first + tile.columns, vocabulary))
        at = (row, ct.where(is_own, tokens, 0).astype(ct.int32))
        values = ct.gather(scores, at, mask=is_own).astype(ct.float32)
        ct.scatter(out, at, values * ct.where(values < 0, penalty, inverse), mask=is_own)
        index += 1


@BACKEND.implements("repetition_penalty")
def repetition_penalty(scores: Tensor, ids: Tensor, penalty: float) -> Tensor:
    out, tile = scores.new_empty(scores.shape, dtype=torch.float32), configs.repetition_penalty(gpu_of(scores))
    if ids.numel() == 0:
        return out.copy_(scores)
    blocks = scores.shape[0] * cdiv(scores.shape[1], tile.columns)
    sampling_penalty.launch(blocks, tile, scores, ids, out, penalty, reciprocal(penalty))
    return out
