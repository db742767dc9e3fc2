"""A head as one tile, or as two. Tile sides are powers of two, so 96 features in one tile would be a quarter padding.

    features   0         64    96   128
               |    64   |  32  |          two tiles, where one would reach to 128

A product over the features is then the sum of two, and a product that makes features has two accumulators.
"""

import cuda.tile as ct

from tilegym.kernels.cutile.tile_math import ZERO, Tile, dot

Pieces = tuple[Tile, ...]
Place = tuple[Tile, Tile, Tile]  # the batch, the head and the tile of tokens


def widths_of(features: int) -> tuple[int, ...]:
    """`features` is a power of two, or the sum of two."""
    narrow = features & -features
    return (features,) if narrow == features else (features - narrow, narrow)


def load_pieces(x: ct.Array, at: Place, rows: int, features: int, latency: int | None = None) -> Pieces:
    def load(index: int, width: int) -> Tile:
        return ct.load(x, (*at, index), (1, 1, rows, width), padding_mode=ZERO, latency=latency).reshape((rows, width))

    widths = widths_of(features)
    return tuple(load(i * widths[0] // widths[i], widths[i]) for i in ct.static_iter(range(len(widths))))


def store_pieces(out: ct.Array, at: Place, pieces: Pieces) -> None:
    for i in ct.static_iter(range(len(pieces))):
        index = i * pieces[0].shape[1] // pieces[i].shape[1]
        ct.store(out, (*at, index), pieces[i].astype(out.dtype)[None, None, :, :])


def zero_pieces(rows: int, features: int) -> Pieces:
    widths = widths_of(features)
    return tuple(ct.zeros((rows, width), ct.float32) for width in ct.static_iter(widths))


def times(pieces: Pieces, factor: Tile) -> Pieces:
    return tuple(piece * factor for piece in ct.static_iter(pieces))


def converted(pieces: Pieces, dtype: Tile) -> Pieces:
    return tuple(piece.astype(dtype) for piece in ct.static_iter(pieces))


def kept_rows(pieces: Pieces, is_kept: Tile) -> Pieces:
    """The others become zeros, even if they were NaN."""
    return tuple(ct.where(is_kept, piece, ct.zeros(piece.shape, piece.dtype)) for piece in ct.static_iter(pieces))


def dot_over_features(a: Pieces, b: Pieces, tf32: bool) -> Tile:
    """`a @ b.T`."""
    total = ct.zeros((a[0].shape[0], b[0].shape[0]), ct.float32)
    for i in ct.static_iter(range(len(a))):
        total = dot(a[i], b[i].transpose(), total, tf32)
    return total


def add_weighted(totals: Pieces, weights: Tile, pieces: Pieces, tf32: bool) -> Pieces:
    """`totals + weights @ pieces`."""
    return tuple(dot(weights, pieces[i], totals[i], tf32) for i in ct.static_iter(range(len(pieces))))
