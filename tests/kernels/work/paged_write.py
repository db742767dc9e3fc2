"""The write to pages."""

import torch

from tests.kernels.work.helpers import empty, serve
from tilegym import ops


def write(tokens, dtype=torch.bfloat16, **scales):
    k, pages = empty(tokens, 2, 128), empty(8, 48, 2, 128, dtype=dtype)
    serve(ops.write_kv_pages, k, k, pages, pages, empty(tokens, dtype=torch.int64), **scales)


ON_TRITON = True
WORK = {"write to pages": lambda: write(64)}
CORE = ("write to pages",)
LENGTHS = {"write to pages": write}
