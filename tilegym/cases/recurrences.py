"""The linear attention of Qwen3.5, with its convolution, and Mamba2."""

import torch
from torch import Tensor

from tilegym.cases.case import DTYPE, Case, normal

KEY_HEADS, HEADS, WIDTH, TAPS = 16, 32, 128, 4  # of Qwen3.5
CHANNELS = (2 * KEY_HEADS + HEADS) * WIDTH
CHUNK = 64  # at which the FLOPs are counted


def delta_rule(batch: int, tokens: int) -> Case:
    def make() -> tuple[Tensor, ...]:
        q, k, v = (normal(batch, tokens, heads, WIDTH) for heads in (KEY_HEADS, KEY_HEADS, HEADS))
        g, beta = torch.rand(2, batch, tokens, HEADS)
        return q, k, v, -0.1 * g, beta.to(DTYPE), torch.randn(batch, HEADS, WIDTH, WIDTH)

    return Case(
        "recurrent_gated_delta_rule" if tokens == 1 else "chunk_gated_delta_rule",
        f"b{batch}-t{tokens}",
        make,
        batch * (tokens * (CHANNELS + HEADS * (WIDTH + 3)) + 4 * HEADS * WIDTH**2),  # g and the states are fp32
        0 if tokens == 1 else batch * tokens * HEADS * WIDTH * (6 * WIDTH + 8 * CHUNK),
        options={"output_final_state": True, "use_qk_l2norm_in_kernel": True},
        keywords=("initial_state",),
        results=2,
        on_triton=False,
    )


def mamba2(batch: int, tokens: int, heads: int = HEADS, groups: int = HEADS, width: int = WIDTH) -> Case:
    """With `dt` at 1 and `d` at 0 it is plain gated linear attention, so a peer needs no further kernel."""

    def make() -> tuple[Tensor, ...]:
        b, c = (normal(batch, tokens, groups, WIDTH, std=WIDTH**-0.25) for _ in range(2))
        x, a, dt = normal(batch, tokens, heads, width), -0.1 * torch.rand(heads), torch.ones(batch, tokens, heads)
        return x, a, b, c, torch.zeros(heads), dt, torch.randn(batch, heads, width, WIDTH)

    elements = batch * (2 * tokens * (heads * (width + 1) + groups * WIDTH) + 4 * heads * width * WIDTH)
    flops = 2 * batch * tokens * (heads * width * (2 * WIDTH + CHUNK) + groups * WIDTH * CHUNK)
    return Case("mamba2_chunk_forward", f"b{batch}-t{tokens}", make, elements, flops, results=2, on_triton=False)


def mamba2_backward(batch: int, tokens: int, heads: int, groups: int, width: int) -> Case:
    forward = mamba2(batch, tokens, heads, groups, width)

    def make() -> tuple[Tensor, ...]:
        inputs = forward.make()
        return *inputs, torch.randn_like(inputs[0]), torch.randn_like(inputs[6])

    results = batch * heads * width * (tokens + 2 * WIDTH)  # y, and the state in fp32
    elements = 2 * forward.elements - results  # each input and its gradient, but only the gradient of each result
    flops = 2 * forward.flops
    return Case("mamba2_chunk_backward", forward.label, make, elements, flops, results=7, on_triton=False)


def conv(batch: int, tokens: int) -> Case:
    def make() -> tuple[Tensor, ...]:
        state = [normal(batch, CHANNELS, TAPS)] if tokens == 1 else []
        return normal(batch, tokens, CHANNELS).mT, *state, normal(CHANNELS, TAPS)

    op, states = ("causal_conv1d_update", 2 * batch) if tokens == 1 else ("causal_conv1d", 0)
    elements = CHANNELS * (2 * batch * tokens + (1 + states) * TAPS)
    return Case(op, f"b{batch}-t{tokens}", make, elements, options={"activation": "silu"}, on_triton=False)


CASES = (
    delta_rule(1, 8192),
    delta_rule(4, 4096),
    delta_rule(1, 1),
    delta_rule(64, 1),
    mamba2(4, 4096),
    mamba2(4, 4096).in_training(0, 2, 3, traffic=2.75),  # the peer has no gradient of `a` to compare with
    mamba2_backward(8, 1024, heads=80, groups=1, width=64),  # Mamba2-2.7B
    conv(4, 4096),
    conv(64, 1),
)
