"""The kernels that both tile languages have."""

import torch

from tests.kernels.work.helpers import empty, serve, trained
from tilegym import ops
from tilegym.backend.launching import chained


def attention(queries, features=128, *, batch=1, keys=1024, dtype=torch.bfloat16, **options):
    q, k = empty(batch, 8, queries, features, dtype=dtype), empty(batch, 2, keys, features, dtype=dtype)
    serve(ops.attention, q, k, k.clone(), causal=True, **options)


def every_attention_option(queries):
    per_head, per_row, per_key = empty(8), empty(1, dtype=torch.int64), empty(1, 1024, dtype=torch.int64)
    tensors = {"sinks": per_head, "alibi_slopes": per_head.detach(), "kv_lens": per_row, "q_offset": per_row}
    tensors |= {"key_mask": per_key.bool(), "segment_ids": per_key, "bias": empty(queries, 1024).detach()}
    attention(queries, window=99, softcap=30.0, return_lse=True, **tensors)


def projections(m, n, k, dtype=torch.bfloat16):
    x, weight = empty(m, k, dtype=dtype), empty(n, k, dtype=dtype)
    serve(ops.linear, x, weight, empty(n, dtype=dtype), activation="gelu", residual=empty(m, n, dtype=dtype))
    serve(ops.gated_linear, x, weight, weight)


def moe(tokens, dtype=torch.bfloat16):
    weights = (empty(8, 512, 512, dtype=dtype), empty(8, 512, 256, dtype=dtype))
    routing = (empty(tokens, 2), empty(tokens, 2, dtype=torch.int64))
    serve(ops.fused_moe, empty(tokens, 512, dtype=dtype), *weights, *routing)


def row_ops(tokens, width=3584):
    x, heads, table = empty(tokens, width), empty(1, tokens, 8, 128).transpose(1, 2), empty(1, tokens, 128).detach()
    serve(ops.softmax, x)
    serve(ops.rms_norm, x, None, x[0], 1e-6, x[0])
    serve(ops.add_rms_norm, x, x, x[0], 1e-6)
    serve(ops.gated_activation, x, x)
    serve(ops.rope, heads, heads, table, table)


def packed_attention(tokens):
    q, k, offsets = empty(tokens, 8, 128), empty(tokens, 2, 128), empty(5, dtype=torch.int32)
    serve(ops.attention_varlen, q, k, k.clone(), offsets, offsets, tokens, tokens, causal=True)


def losses(tokens, classes=49152, **options):
    target = torch.zeros(tokens, dtype=torch.int64)
    serve(ops.cross_entropy, empty(tokens, classes), target, **options)
    serve(ops.fused_linear_cross_entropy, empty(tokens, 8), empty(classes, 8), target, **options)


def step_attention(batch, slots=1024, features=128, dtype=torch.bfloat16):
    q, k, cache = (empty(batch, *shape, features, dtype=dtype) for shape in ((8,), (2,), (2, slots)))
    counts, table, gains = empty(batch, dtype=torch.int64), q[:, 0], q[0, 0]
    options = {"starts": counts, "q_norm_weight": gains, "k_norm_weight": gains, "softcap": 50.0}
    serve(ops.attention_step, q, k, k, cache, cache, counts, table, table, **options)


@chained()
def step(batch):
    x, weight = empty(batch, 4096), empty(4096, 4096)
    serve(ops.norm_qkv, x, x[0], 1e-6, weight, weight[:512], weight[:512], x[0])
    step_attention(batch, features=128 if batch == 1 else 256)
    if batch == 1:
        serve(ops.topk_router, empty(1, 128), 8)
        moe(1)


WORK = {
    "rows": lambda: row_ops(64),
    "long rows": lambda: row_ops(2, 151936),
    "one row": lambda: projections(1, 4096, 4096),
    "few rows": lambda: projections(16, 4096, 4096),
    "split depth": lambda: projections(5, 512, 4096, torch.float16),
    "small gemm": lambda: projections(100, 512, 320),
    "unaligned gemm": lambda: projections(100, 500, 300),
    "large gemm": lambda: projections(2048, 2048, 1024),
    "fp32 gemm": lambda: projections(128, 128, 128, torch.float32),
    "prefill": lambda: attention(1024),
    "prefill 256": lambda: attention(1024, 256, window=512, softcap=50.0),
    "prefill 512": lambda: attention(1024, 512),
    "prefill fp32": lambda: attention(1024, 64, dtype=torch.float32),
    "prefill options": lambda: every_attention_option(1024),
    "decode": lambda: attention(1),
    "decode batch 256": lambda: attention(1, 256, batch=64, keys=64, dtype=torch.float16),
    "decode options": lambda: every_attention_option(4),
    "step": lambda: step(1),
    "step of 64": lambda: step(64),
    "moe": lambda: moe(2048),
    "moe few": lambda: moe(4),
    "train rows": trained(lambda: row_ops(64)),
    "train long rows": trained(lambda: row_ops(2, 151936)),
    "train large gemm": trained(lambda: projections(2048, 2048, 1024)),
    "train attention": trained(lambda: attention(1024)),
    "train attention 256": trained(lambda: attention(1024, 256, window=512, softcap=50.0)),
    "train attention fp32": trained(lambda: attention(1024, 256, dtype=torch.float32)),
    "train attention options": trained(lambda: every_attention_option(1024)),
    "train packed": trained(lambda: packed_attention(1024)),
    "train moe": trained(lambda: moe(2048)),
    "train moe few": trained(lambda: moe(4)),
    "train losses": trained(lambda: losses(4, softcap=30.0, label_smoothing=0.1)),
}
# Enough to reach every kernel.
CORE = (
    "train rows",
    "train long rows",
    "split depth",
    "small gemm",
    "decode",
    "step",
    "step of 64",
    "train attention",
    "train moe",
    "train losses",
)


LENGTHS = {
    "rows": row_ops,
    "softmax width": lambda n: serve(ops.softmax, empty(32, n)),
    "gemm": lambda n: serve(ops.linear, empty(n, 256), empty(8192, 256)),
    "prefill": lambda n: attention(n, keys=n),
    "padded prefill": lambda n: attention(n, keys=n, batch=2, key_mask=empty(2, n, dtype=torch.int32)),
    "chunk on a cache": lambda n: attention(n, keys=8192),
    "decode": lambda n: attention(1, keys=n),
    "padded decode": lambda n: attention(1, keys=n, batch=2, key_mask=empty(2, n, dtype=torch.int32)),
    "biased prefill": lambda n: attention(n, keys=n, bias=empty(n, n)),
    "biased chunk": lambda n: attention(n, keys=n + 100, bias=empty(n, n + 100)),
    "moe": moe,
    "step": lambda n: step_attention(1, n),
    "train rows": trained(row_ops),
    "train attention": trained(lambda n: attention(n, keys=n)),
    "train packed": trained(packed_attention),
    "train moe": trained(moe),
    "train losses": trained(lambda n: losses(n, 64)),
}
