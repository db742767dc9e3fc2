"""The recurrences. Without tokens they would still return a state, so their empty call has no batch."""

import torch

from tests.helpers import randn


def delta_inputs(tokens, *, batch=1, heads=(1, 2), features=24, width=40, dtype=torch.bfloat16):
    """query, key, value, g and beta. The keys are short enough to need no norm."""
    q, k = (randn(batch, tokens, heads[0], features, dtype=dtype, scale=features**-0.5) for _ in range(2))
    g, beta = (randn(batch, tokens, heads[1], dtype=torch.float32).sigmoid() for _ in range(2))
    return q, k, randn(batch, tokens, heads[1], width, dtype=dtype), -0.05 * g, beta.to(dtype)


def delta_state(key, value):
    return randn(value.shape[0], value.shape[2], key.shape[3], value.shape[3], dtype=torch.float32)


def mamba2_inputs(tokens, *, batch=1, heads=4, groups=2, features=24, width=16, dtype=torch.bfloat16):
    """x, a, b, c, d, dt and the initial state."""
    b, c = (randn(batch, tokens, groups, features, dtype=dtype, scale=0.5) for _ in range(2))
    a, d, dt = (randn(*shape, dtype=torch.float32) for shape in ((heads,), (heads,), (batch, tokens, heads)))
    state = randn(batch, heads, width, features, dtype=torch.float32)
    return randn(batch, tokens, heads, width, dtype=dtype), -0.2 * a.sigmoid(), b, c, d, 0.5 * dt.sigmoid(), state


def with_incoming(inputs):
    return *inputs, *(randn(*x.shape, dtype=x.dtype) for x in (inputs[0], inputs[6]))


def _delta_rule(n):
    inputs = delta_inputs(n, batch=min(n, 2))
    flags = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return inputs, {"initial_state": delta_state(*inputs[1:3]), **flags}


def _conv(n):
    return randn(2, n, 96).mT, randn(2, 96, 4), randn(96, 4), randn(96)


def _prefill_conv(n):
    x, state, *filter_ = _conv(n)
    return (x, *filter_), {"activation": "silu", "initial_state": state}


# In 16 bits, whether a gradient of a few numbers errs less than twice PyTorch's is a matter of luck.
TRAINABLE = {
    "mamba2_chunk_forward": lambda n: (mamba2_inputs(n, batch=min(n, 1), heads=3, groups=1, dtype=torch.float32), {})
}
FORWARD_ONLY = {
    "causal_conv1d": _prefill_conv,
    "chunk_gated_delta_rule": _delta_rule,
    "recurrent_gated_delta_rule": lambda n: _delta_rule(-(-n // 10) + n % 2),
    "mamba2_chunk_backward": lambda n: (with_incoming(mamba2_inputs(n, heads=4 if n else 0, dtype=torch.float32)), {}),
}
WRITING = {"causal_conv1d_update": lambda n: (_conv(n), {"activation": "silu"})}
