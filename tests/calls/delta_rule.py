"""Without tokens it would still return a state, so its empty call has no batch."""

import torch

from tests.helpers import randn


def delta_inputs(tokens, *, batch=1, heads=(1, 2), features=24, width=40, dtype=torch.bfloat16):
    """query, key, value, g and beta. The keys are short enough to need no norm."""
    q, k = (randn(batch, tokens, heads[0], features, dtype=dtype, scale=features**-0.5) for _ in range(2))
    g, beta = (randn(batch, tokens, heads[1], dtype=torch.float32).sigmoid() for _ in range(2))
    return q, k, randn(batch, tokens, heads[1], width, dtype=dtype), -0.05 * g, beta.to(dtype)


def delta_state(key, value):
    return randn(value.shape[0], value.shape[2], key.shape[3], value.shape[3], dtype=torch.float32)


def _delta_rule(n):
    inputs = delta_inputs(n, batch=min(n, 2))
    flags = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return inputs, {"initial_state": delta_state(*inputs[1:3]), **flags}


TRAINABLE = {"chunk_gated_delta_rule": _delta_rule}
FORWARD_ONLY = {"recurrent_gated_delta_rule": lambda n: _delta_rule(-(-n // 10) + n % 2)}
