"""Attention on pages and in float8."""

import torch

from tests.kernels.work.attention import attention
from tests.kernels.work.attention_step import step_attention
from tests.kernels.work.helpers import empty, serve
from tests.kernels.work.paged_write import write
from tilegym import ops

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def _scales(dtype):
    return dict.fromkeys(("k_scale", "v_scale"), empty(1, dtype=torch.float32)) if dtype.itemsize == 1 else {}


def paged(queries, batch=1, *, size=16, width=64, features=128, dtype=torch.bfloat16, **options):
    q = empty(batch, 8, queries, features, dtype=torch.bfloat16 if dtype.itemsize == 1 else dtype)
    pages, table = empty(8, size, 2, features, dtype=dtype), empty(batch, width, dtype=torch.int32)
    lengths = empty(batch, dtype=torch.int32)
    serve(ops.paged_attention, q, pages, pages, table, lengths, causal=True, **_scales(dtype), **options)


WORK = {
    "pages": lambda: paged(1024, size=32, features=16),
    "paged decode": lambda: paged(1, 128),
    "fp8 prefill": lambda: attention(1024, dtype=E4M3),
    "paged prefill": lambda: paged(1024),
    "fp8 pages": lambda: (write(64, E4M3, **_scales(E4M3)), paged(1024, features=64, dtype=E4M3)),
    "paged decode options": lambda: paged(4, size=48, window=99, softcap=30.0, sinks=empty(8), return_lse=True),
    "paged decode 256": lambda: paged(1, 128, size=256, features=256),
    "paged decode of a draft head": lambda: [paged(1, features=features, window=512) for features in (256, 512)],
    "paged prefill 512": lambda: paged(1024, features=512),
    "unaligned pages": lambda: paged(1, size=6, features=18),
    "paged fp32": lambda: paged(1024, features=64, dtype=torch.float32),
    "pages of one token": lambda: paged(1, 128, size=1),
    "fp8 paged decode": lambda: paged(1, 128, dtype=E5M2),
    "fp8 decode": lambda: attention(1, 16, dtype=E5M2),
    "step 512": lambda: step_attention(1, features=512),
}
CORE = ("pages",)
LENGTHS = {"paged decode": lambda n: paged(1, width=n), "paged prefill": paged}
