"""Attention one score at a time, for holding the spellings to the conventions that they promise."""

import itertools
import math

import torch

from tests.helpers import randn
from tilegym.testing import relative_error


def operands(queries, keys, dtype=torch.float32):
    """Two rows, four query heads on two, and 8 features."""
    return randn(2, 4, queries, 8, dtype=dtype), *randn(2, 2, 2, keys, 8, dtype=dtype)


def by_loop(q, k, v, sees, *, scale=None, cap=None, added=lambda b, h, i, j: 0.0, sinks=None):
    """`sees` and `added` take the row, the head, the query and the key."""
    q, k, v = (x.detach().cpu().double() for x in (q, k, v))
    scale = 1 / math.sqrt(q.shape[3]) if scale is None else scale
    out = q.new_zeros((*q.shape[:3], v.shape[3]))
    for b, h, i in itertools.product(*map(range, q.shape[:3])):
        kv_head, total = h // (q.shape[1] // k.shape[1]), 0.0 if sinks is None else math.exp(sinks[h])
        for j in range(k.shape[2]):
            if sees(b, h, i, j):
                score = scale * float(q[b, h, i] @ k[b, kv_head, j])
                score = score if cap is None else cap * math.tanh(score / cap)
                weight = math.exp(score + float(added(b, h, i, j)))
                out[b, h, i] += weight * v[b, kv_head, j]
                total += weight
        out[b, h, i] /= total or 1
    return out


def assert_same(actual, expected):
    assert relative_error(actual, expected) < 2e-6
