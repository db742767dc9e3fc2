"""A decoding step's attention, among the step's other launches."""

import torch

from tests.kernels.work.helpers import empty, serve
from tests.kernels.work.moe import moe
from tilegym import ops
from tilegym.backend.launching import chained
from tilegym.configs import next_power_of_2


def step_attention(batch, slots=1024, features=128, dtype=torch.bfloat16, page=None, rotary=None, **options):
    q, k, cache = (empty(batch, *shape, features, dtype=dtype) for shape in ((8,), (2,), (2, slots)))
    counts, angles, gains = empty(batch, dtype=torch.int64), q[:, 0, :rotary], q[0, 0]
    options |= {"starts": counts, "q_norm_weight": gains, "k_norm_weight": gains, "softcap": 50.0}
    if page is not None:
        cache = empty(9, 2, page, 2, features, dtype=dtype)[:, 0].transpose(1, 2)
        options["block_table"] = empty(batch, max(next_power_of_2(-(-slots // page)), 32), dtype=torch.int32)
    serve(ops.attention_step, q, k, k, cache, cache, counts, angles, angles, **options)


@chained()
def step(batch):
    x, weight = empty(batch, 4096), empty(4096, 4096)
    serve(ops.norm_qkv, x, x[0], 1e-6, weight, weight[:512], weight[:512], x[0])
    step_attention(batch, features=128 if batch == 1 else 256, page=None if batch == 1 else 16, rotary=64)
    if batch == 1:
        serve(ops.topk_router, empty(1, 128), 8)
        moe(1)


ON_TRITON = True
WORK = {
    "step": lambda: step(1),
    "step of 64": lambda: step(64),
    "step on pages": chained()(lambda: [step_attention(batch, page=16) for batch in (1, 32, 256)]),
    "step on pages of 48": lambda: step_attention(4, features=64, page=48),
    "step with no turn": chained()(lambda: step_attention(1, page=16, rotary=2)),
    "step by pairs": chained()(lambda: step_attention(16, page=16, rotary=64, interleaved=True)),
    "step on pages of 5": lambda: step_attention(4, page=5),
}
CORE = ("step", "step of 64")
LENGTHS = {"step": lambda n: step_attention(1, n), "step on pages": lambda n: step_attention(32, 16 * n, page=16)}
