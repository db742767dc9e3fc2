import torch

from tests.kernels.work.helpers import empty, serve, trained
from tilegym import ops


def delta_rule(op, tokens, batch=1, features=128, dtype=torch.bfloat16):
    q, v = empty(batch, tokens, 16, features, dtype=dtype), empty(batch, tokens, 32, 128, dtype=dtype)
    g, state = empty(batch, tokens, 32, dtype=torch.float32), empty(batch, 32, features, 128, dtype=torch.float32)
    serve(op, q, q, v, g, g.to(dtype), initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True)


def delta_rules(tokens, **sizes):
    for op in (ops.chunk_gated_delta_rule, ops.recurrent_gated_delta_rule):
        delta_rule(op, tokens, **sizes)


def chunks(tokens, **sizes):
    delta_rule(ops.chunk_gated_delta_rule, tokens, **sizes)


def documents(tokens=256):
    """As Qwen3.5-2B trains."""
    q, g, seq_idx = (
        empty(2, tokens, 16, 128),
        empty(2, tokens, 16, dtype=torch.float32),
        empty(2, tokens, dtype=torch.int32),
    )

    def without_a_state(*inputs, backend):
        return ops.chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True, seq_idx=seq_idx, backend=backend)[0]

    serve(without_a_state, q, q, q, g, g.bfloat16())


WORK = {
    "small delta rule": lambda: delta_rules(1, features=16, dtype=torch.float32),
    "delta rule on whole heads": lambda: delta_rules(256, batch=4),
    "delta rule": lambda: delta_rules(256),
    "delta rule in fp16": lambda: delta_rules(256, dtype=torch.float16),
    "delta rule in fp32": lambda: delta_rules(256, dtype=torch.float32),
    "delta rule with wide keys": lambda: delta_rules(256, features=256),
    "delta rule with wide keys in fp32": lambda: delta_rules(256, features=256, dtype=torch.float32),
    "train small delta rule": trained(lambda: chunks(1, features=16, dtype=torch.float32)),
    "train delta rule on documents": trained(documents),
    "train delta rule on whole heads": trained(lambda: chunks(256, batch=4)),
    "train delta rule": trained(lambda: chunks(256)),
    "train delta rule in fp16": trained(lambda: chunks(256, dtype=torch.float16)),
    "train delta rule in fp32": trained(lambda: chunks(256, dtype=torch.float32)),
    "train delta rule with wide keys": trained(lambda: chunks(256, features=256)),
    "train delta rule with wide keys in fp32": trained(lambda: chunks(256, features=256, dtype=torch.float32)),
}
CORE = ("small delta rule", "train small delta rule")
LENGTHS = {"delta rule": delta_rules, "train delta rule": trained(documents)}
