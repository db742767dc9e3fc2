"""Building the `tilecpp` kernels for a model's sizes, for a card that need not be present."""

import functools
from collections.abc import Callable

import torch

from tilegym import ops
from tilegym.backend.launching import compile_ahead
from tilegym.cases.of_model import ModelSizes
from tilegym.configs import Gpu
from tilegym.testing.emulator import standing_in

_BACKEND = "tilecpp"


def precompile(model: ModelSizes, dtype: torch.dtype, arch: int) -> list[str]:
    """Fill the cache of cubins. Returns why the backend declines each op that was left out."""
    declined = []

    def call_each() -> None:
        for call in calls(model, dtype):
            try:
                call(backend=_BACKEND)
            except NotImplementedError as refusal:
                declined.append(str(refusal))

    with standing_in(Gpu.typical(arch), tilecpp=lambda *_: None):
        compile_ahead(call_each)
    return list(dict.fromkeys(declined))


def calls(model: ModelSizes, dtype: torch.dtype) -> list[Callable[..., object]]:
    """One for each tile. Sizes that a kernel takes at run time are only as large as its tile needs."""
    empty, call = functools.partial(torch.empty, dtype=dtype), functools.partial
    (q, k), angles = (empty(1, heads, 16, model.head_dim) for heads in model.heads), empty(1, 16, model.head_dim)
    found: list[Callable[..., object]] = [
        call(ops.softmax, empty(1, model.vocabulary)),
        call(ops.rms_norm, empty(1, model.hidden), (model.hidden,), empty(model.hidden), 1e-6),
        call(ops.rope, q, k, angles, angles),
        call(ops.attention, q, k, k),
    ]
    for batch in (2**n for n in range(10)):  # decoding has a tile for few rows and for many, split or not
        found.append(call(ops.attention, *(x.expand(batch, -1, -1, -1) for x in (q[:, :, :1], k, k))))
    for rows in (16, 2048):
        found += [call(ops.matmul, empty(rows, 64), b) for b in (empty(64, 2048), empty(2048, 64).T)]
    if model.experts is not None:
        count, top_k, _ = model.experts
        for tokens in (1, 16 * count, 4096):
            choices = (empty(tokens, top_k), torch.zeros(tokens, top_k, dtype=torch.int64))
            found.append(call(ops.fused_moe, empty(tokens, 64), empty(count, 128, 64), empty(count, 64, 64), *choices))
    return found
