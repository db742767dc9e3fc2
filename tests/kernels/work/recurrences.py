"""The recurrences and their convolution."""

import torch

from tests.kernels.work.helpers import empty, serve, trained
from tilegym import ops


def conv(tokens, channels_last=True):
    x = empty(2, tokens, 2048).mT if channels_last else empty(2, 2048, tokens)
    serve(ops.causal_conv1d_update, x, empty(2, 2048, 4), empty(2048, 4), empty(2048), activation="silu")


def delta_rule(op, tokens, batch=1, features=128, dtype=torch.bfloat16):
    q, v = empty(batch, tokens, 16, features, dtype=dtype), empty(batch, tokens, 32, 128, dtype=dtype)
    g, state = empty(batch, tokens, 32, dtype=torch.float32), empty(batch, 32, features, 128, dtype=torch.float32)
    serve(op, q, q, v, g, g.to(dtype), initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True)


def mamba2(tokens, features=128, width=64, dtype=torch.bfloat16):
    x, b = empty(2, tokens, 48, width, dtype=dtype), empty(2, tokens, 2, features, dtype=dtype)
    a, dt, state = (empty(*shape, dtype=torch.float32) for shape in ((48,), (2, tokens, 48), (2, 48, width, features)))
    serve(ops.mamba2_chunk_forward, x, a, b, b, a, dt, state)


def delta_rules(tokens, **sizes):
    for op in (ops.chunk_gated_delta_rule, ops.recurrent_gated_delta_rule):
        delta_rule(op, tokens, **sizes)


def chunked(tokens=256, **sizes):
    delta_rules(tokens, **sizes)
    trained(mamba2)(tokens, **sizes)


WORK = {
    "causal conv": lambda: (serve(ops.causal_conv1d, empty(1, 16, 256).mT, empty(256, 2)), conv(1)),
    "small recurrences": lambda: chunked(1, features=16, dtype=torch.float32),  # the quickest to build
    "train recurrences": chunked,
    "train recurrences on whole heads": lambda: (delta_rules(256, batch=4), trained(mamba2)(256, width=128)),
    "train recurrences in fp16": lambda: chunked(dtype=torch.float16),
    "train recurrences in fp32": lambda: chunked(dtype=torch.float32),
    "train recurrences with wide keys": lambda: chunked(features=256),
    "train recurrences with wide keys in fp32": lambda: chunked(features=256, dtype=torch.float32),
    "causal conv after a state": lambda: (conv(256), conv(256, channels_last=False)),
}
CORE = ["causal conv", "small recurrences"]
LENGTHS = {"causal conv": conv, "delta rule": delta_rules, "train mamba2": trained(mamba2)}
