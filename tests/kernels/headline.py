"""The calls behind the README's table, with the sizes of a 7B model, for tests that build their kernels."""

import torch

from tests.kernels.work import (
    attention,
    attention_step,
    delta_rule,
    fp8_gemm,
    mamba2,
    mla,
    moe,
    rms_norm,
    rope,
    softmax,
)
from tests.kernels.work.helpers import empty, serve, trained
from tilegym import ops

HIDDEN, INNER = 3584, 18944


def products(rows):
    """A layer's four, as a decoding step makes them."""
    x, inner, square, wide = empty(rows, HIDDEN), empty(rows, INNER), empty(HIDDEN, HIDDEN), empty(INNER, HIDDEN)
    serve(ops.norm_qkv, x, x[0], 1e-6, square, square[:512], square[:512], x[0], x[0, :512], x[0, :512])
    serve(ops.linear, x, square, residual=x)
    serve(ops.norm_gated_linear, x, x[0], 1e-6, wide, wide)
    serve(ops.linear, inner, empty(HIDDEN, INNER), residual=x)


def large_products():
    x, weight = empty(2048, HIDDEN), empty(HIDDEN, HIDDEN)
    serve(ops.linear, x, weight)
    serve(ops.gated_linear, x, weight, weight)


def rows():
    rms_norm.rms_norm(64)
    rope.rope(64)
    serve(ops.gated_activation, *empty(2, 64, INNER))
    for width in (4096, 32768, 151936):
        softmax.softmax(2, width)


HEADLINE = {
    "prefill": lambda: attention.attention(1024),
    "gemma2 prefill": lambda: attention.attention(1024, 256, window=512, softcap=50.0),
    "prefill with sinks": lambda: attention.attention(1024, 64, sinks=empty(8)),
    "prefill with alibi": lambda: attention.attention(1024, alibi_slopes=empty(8, dtype=torch.float32)),
    "train attention": trained(lambda: attention.attention(1024)),
    "decode": lambda: attention.attention(1),
    "step": lambda: [attention_step.step_attention(batch, page=16) for batch in (1, 64)],
    "mla": mla.prefill,
    "delta rule": lambda: delta_rule.chunks(256),
    "mamba2": lambda: mamba2.mamba2(256),
    "one row": lambda: products(1),
    "16 rows": lambda: products(16),
    "64 rows": lambda: products(64),
    "large gemm": large_products,
    "fp8 gemm": lambda: fp8_gemm.scaled(1024),
    "moe": lambda: moe.moe(2048),
    "moe few": lambda: moe.moe(4),
    "rows": rows,
}
