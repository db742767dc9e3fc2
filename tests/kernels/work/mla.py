"""Latent attention."""

import torch

from tests.kernels.work.helpers import empty, serve, trained
from tilegym import ops


def prefill(tokens=1024, features=128, rotary=64, dtype=torch.bfloat16):
    q, qpe = (empty(1, 16, tokens, size, dtype=dtype) for size in (features, rotary))
    serve(ops.mla, q, q, q, qpe, qpe[:, :1], True)


def decoding(batch=16, keys=1024, heads=16, features=512, rotary=64, dtype=torch.bfloat16):
    inputs = (empty(batch, rows, size, dtype=dtype) for rows in (heads, keys) for size in (features, rotary))
    serve(ops.mla_decoding, *inputs)


def sparse(tokens=1024, heads=16, features=128, rotary=64, dtype=torch.bfloat16, keys_are_values=False):
    q, qpe, k, kpe = (empty(1, rows, tokens, size, dtype=dtype) for rows in (heads, 1) for size in (features, rotary))
    indices = empty(1, tokens, 1, 128, dtype=torch.int32)
    serve(ops.sparse_mla, q, k, k if keys_are_values else k.clone(), indices, qpe, kpe)


def each_kernel(**sizes):
    for work in (prefill, decoding, sparse):
        work(**sizes)


WORK = {
    "mla": each_kernel,
    "train mla": trained(prefill),
    "train sparse mla": trained(sparse),
    "train sparse latents": trained(lambda: sparse(heads=128, features=512, keys_are_values=True)),
    "train sparse mla 512": trained(lambda: sparse(features=512, rotary=128)),
    "train sparse mla fp32": trained(lambda: sparse(features=512, rotary=128, dtype=torch.float32)),
}
CORE = ("mla", "train sparse mla")
LENGTHS = {"mla": lambda n: (prefill(n), decoding(2, n), sparse(n)), "train sparse mla": trained(sparse)}
