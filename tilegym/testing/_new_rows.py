from tilegym.testing.tiles import Tile, unwrap

__all__ = ["wrapping_add", "wrapping_mul"]


def wrapping_add(x: Tile, y: Tile | int) -> Tile:
    return Tile((x.data.long() + unwrap(y)).to(x.data.dtype))


def wrapping_mul(x: Tile, y: Tile | int) -> Tile:
    return Tile((x.data.long() * unwrap(y)).to(x.data.dtype))
