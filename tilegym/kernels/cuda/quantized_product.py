"""Launching a kernel that is written over `quantized_product.cuh`."""

import math
from collections.abc import Sequence
from ctypes import c_int32
from typing import Any

from torch import Tensor

from tilegym._quantized import QuantizedWeight
from tilegym.configs.cuda.quantized import Layout
from tilegym.kernels.cuda.launch import ELEMENTS, get_kernel
from tilegym.kernels.cuda.quantized_weight import as_macros, codes_in_a_piece, has_dense_rows, is_read_in_place
from tilegym.kernels.shared.operands import cdiv

TILE_ROWS = 16
_SHARED_BYTES, _TABLE_BYTES = 214 * 1024, 32 * 1024  # the kernels' other static variables take the rest of 227 KiB


def launch_product(
    function: tuple[str, str],
    layout: Layout,
    clusters: int,
    x: Tensor,
    weights: Sequence[QuantizedWeight],
    arguments: tuple[Any, ...],
    has_copies: bool = False,
    **macros: Any,
) -> None:
    """The kernel gets `arguments`, then the pieces in a row and the tiles for each cluster.

    In a chain it reads its constants before the launch ahead of it has ended. So it cannot start early if that launch
    copies one: a weight, or with `has_copies` another.
    """
    first, macros = weights[0], macros | as_macros(weights)
    stage_bytes, sums_bytes = layout.warps * _slot_bytes(layout, macros), _sums_bytes(layout)
    room = _SHARED_BYTES - sums_bytes - _TABLE_BYTES * (first.codebook is not None)
    layout = layout._replace(stages=max(min(layout.stages, room // stage_bytes), 1))
    macros |= {name.upper(): value for name, value in layout._asdict().items() if name != "tiles"}
    macros |= {"ELEMENT": ELEMENTS[x.dtype], "DENSE_ROWS": int(all(map(has_dense_rows, weights)))}
    sizes = (c_int32(first.in_features // codes_in_a_piece(first)), c_int32(layout.tiles))
    blocks, shared_bytes = clusters * layout.cluster, layout.stages * stage_bytes + sums_bytes
    kernel = get_kernel(*function, awaits_inputs=not has_copies and all(map(is_read_in_place, weights)), **macros)
    kernel.launch(x.get_device(), blocks, 32 * layout.warps, shared_bytes, *arguments, *sizes)


def _slot_bytes(layout: Layout, macros: dict[str, Any]) -> int:
    spans = layout.pieces // math.gcd(macros["GROUP"], layout.pieces)
    words = (1 + macros["HAS_ZEROS"] + macros["NESTED"]) * cdiv(spans, 2) * 32
    return TILE_ROWS * layout.pieces * 16 + 4 * words


def _sums_bytes(layout: Layout) -> int:
    of_warps = layout.warps * (layout.tiles if layout.tokens == 1 else 2)
    of_blocks = cdiv(layout.tiles, layout.cluster) * layout.cluster
    return (of_warps + of_blocks) * TILE_ROWS * layout.tokens * 4
