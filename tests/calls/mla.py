import torch

from tests.helpers import DEVICE, randn


def prefill_inputs(queries, keys, *, batch=1, heads=(4, 2), dims=(48, 24, 8), dtype=torch.bfloat16):
    """q, k, v, qpe and kpe. `dims` are those of q, v and qpe."""
    shapes = [(heads[0], queries, dims[0]), (heads[1], keys, dims[0]), (heads[1], keys, dims[1])]
    return [randn(batch, *shape, dtype=dtype) for shape in (*shapes, (heads[0], queries, dims[2]), (1, keys, dims[2]))]


def decoding_inputs(batch, keys, *, heads=5, dims=(48, 8), dtype=torch.bfloat16):
    """q, qpe, kv and kpe."""
    return [randn(batch, rows, features, dtype=dtype) for rows in (heads, keys) for features in dims]


def _sparse_mla(n):
    q, k, v, qpe, kpe = prefill_inputs(n, 9, heads=(2, 1))
    return (q, k, v, torch.randint(9, (1, n, 1, 5), device=DEVICE), qpe, kpe), {}


TRAINABLE = {"mla": lambda n: ((*prefill_inputs(n, n), True), {}), "sparse_mla": _sparse_mla}
FORWARD_ONLY = {
    "mla_decoding": lambda n: (tuple(decoding_inputs(min(n, 2), 2 * n)), {}),
}
