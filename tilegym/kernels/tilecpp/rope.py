"""The launcher of `rope.cu`."""

from typing import Any

from torch import Tensor

from tilegym._layout import empty_heads_like
from tilegym.configs.cutile import rope as configs
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.operands import cdiv
from tilegym.kernels.tilecpp.launch import get_kernel, untuned
from tilegym.kernels.tilecpp.operands import addressable, dtype_problem, size_problem, strided, strides_of, unit_of
from tilegym.kernels.tilecpp.registration import BACKEND


def _declines(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, **_: Any) -> str | None:
    if q.dtype != k.dtype or cos.dtype != sin.dtype:
        return "it takes q and k in one dtype, and cos and sin in one"
    return dtype_problem(q, cos) or size_problem(q.numel(), k.numel(), cos.numel())


@BACKEND.implements("rope", declines=_declines, experimental=True)
def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, rotary_dim: int | None, interleaved: bool
) -> tuple[Tensor, Tensor]:
    (batch, _, tokens, features), pairs = q.shape, (cos.shape[2] if rotary_dim is None else rotary_dim) // 2
    q_out, k_out = empty_heads_like(q, features), empty_heads_like(k, features)
    if q.numel() + k.numel() == 0:
        return q_out, k_out
    q, k, cos, sin = map(addressable, (q, k, cos, sin))
    if strides_of(cos) != strides_of(sin):
        cos, sin = cos.contiguous(), sin.contiguous()
    tile = untuned(configs.rope)(gpu_of(q), pairs)
    q_blocks, k_blocks = (batch * cdiv(tokens * x.shape[1], tile.rows) for x in (q, k))
    kernel = get_kernel(
        "rope.cu",
        "rope",
        tile,
        ELEMENT=q.dtype,
        TABLE=cos.dtype,
        UNIT=unit_of(q, k, q_out, k_out, cos, sin),
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        Q_HEADS=max(q.shape[1], 1),
        K_HEADS=max(k.shape[1], 1),
        PAIRS=pairs,
        FEATURES=features,
        INTERLEAVED=interleaved,
    )
    per_batch, per_token = strides_of(cos)
    tables = (cos, sin, per_batch if cos.shape[0] > 1 else 0, per_token)  # one may serve the whole batch
    kernel(q_blocks + k_blocks, *strided(q), *strided(k), *strided(q_out), *strided(k_out), *tables, tokens, q_blocks)
    return q_out, k_out
