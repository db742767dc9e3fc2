import torch

from tests.kernels.work.helpers import empty, serve, trained
from tilegym import ops


def attention(queries, features=128, values=None, *, batch=1, keys=1024, dtype=torch.bfloat16, **options):
    q, k = empty(batch, 8, queries, features, dtype=dtype), empty(batch, 2, keys, features, dtype=dtype)
    serve(ops.attention, q, k, empty(batch, 2, keys, values or features, dtype=dtype), causal=True, **options)


def every_attention_option(queries, *dims):
    per_head, per_row, per_key = empty(8), empty(1, dtype=torch.int64), empty(1, 1024, dtype=torch.int64)
    tensors = {"sinks": per_head, "alibi_slopes": per_head.detach(), "kv_lens": per_row, "q_offset": per_row}
    tensors |= {"key_mask": per_key.bool(), "segment_ids": per_key, "bias": empty(queries, 1024).detach()}
    attention(queries, *dims, window=99, softcap=30.0, return_lse=True, **tensors)


def packed_attention(tokens, features=128):
    q, k, offsets = empty(tokens, 8, features), empty(tokens, 2, features), empty(5, dtype=torch.int32)
    serve(ops.attention_varlen, q, k, k.clone(), offsets, offsets, tokens, tokens, causal=True)


ON_TRITON = True
WORK = {
    "prefill": lambda: attention(1024),
    "prefill 72": lambda: attention(1024, 72),
    "prefill 96 options": lambda: every_attention_option(1024, 96),
    "prefill 192 and 128 options": lambda: every_attention_option(1024, 192, 128),
    "prefill 256": lambda: attention(1024, 256, window=512, softcap=50.0),
    "prefill 512": lambda: attention(1024, 512),
    "prefill fp32": lambda: attention(1024, 64, dtype=torch.float32),
    "prefill options": lambda: every_attention_option(1024),
    "decode": lambda: attention(1),
    "decode batch 256": lambda: attention(1, 256, batch=64, keys=64, dtype=torch.float16),
    "decode options": lambda: every_attention_option(4),
    "train attention": trained(lambda: attention(1024)),
    "train attention 160": trained(lambda: attention(1024, 160)),
    "train attention 192 and 128": trained(lambda: attention(1024, 192, 128)),
    "train attention 256": trained(lambda: attention(1024, 256, window=512, softcap=50.0)),
    "train attention fp32": trained(lambda: attention(1024, 256, dtype=torch.float32)),
    "train attention options": trained(lambda: every_attention_option(1024)),
    "train packed": trained(lambda: packed_attention(1024)),
}
CORE = ("decode", "train attention")
LENGTHS = {
    "prefill": lambda n: attention(n, keys=n),
    "padded prefill": lambda n: attention(n, keys=n, batch=2, key_mask=empty(2, n, dtype=torch.int32)),
    "chunk on a cache": lambda n: attention(n, keys=8192),
    "decode": lambda n: attention(1, keys=n),
    "padded decode": lambda n: attention(1, keys=n, batch=2, key_mask=empty(2, n, dtype=torch.int32)),
    "biased prefill": lambda n: attention(n, keys=n, bias=empty(n, n)),
    "biased chunk": lambda n: attention(n, keys=n + 100, bias=empty(n, n + 100)),
    "train attention": trained(lambda n: attention(n, keys=n)),
    "train packed": trained(packed_attention),
}
