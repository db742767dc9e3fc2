import torch

from tests.kernels.work.helpers import empty, serve, trained
from tilegym import ops


def conv(tokens, channels_last=True):
    x = empty(2, tokens, 2048).mT if channels_last else empty(2, 2048, tokens)
    serve(ops.causal_conv1d_update, x, empty(2, 2048, 4), empty(2048, 4), empty(2048), activation="silu")


def prefill(tokens, taps=4, is_packed=False, has_state=False, dtype=torch.bfloat16):
    x, weight = empty(2, tokens, 2048, dtype=dtype).mT, empty(2048, taps, dtype=dtype)
    options = {"seq_idx": empty(2, tokens, dtype=torch.int32)} if is_packed else {}
    options |= {"bias": empty(2048), "initial_state": empty(2, 2048, taps)} if has_state else {}
    serve(ops.causal_conv1d, x, weight, activation="silu", **options)


WORK = {
    "causal conv": lambda: (serve(ops.causal_conv1d, empty(1, 16, 256).mT, empty(256, 2)), conv(1)),
    "causal conv after a state": lambda: (conv(256), conv(256, channels_last=False)),
    "train short causal conv": trained(lambda: prefill(16, taps=2)),
    "train causal conv": trained(lambda: prefill(256)),
    "train causal conv on documents": trained(lambda: prefill(256, is_packed=True)),
    "train long causal conv in fp32": trained(lambda: prefill(256, 8, True, True, torch.float32)),
}
CORE = ("causal conv", "train short causal conv")
LENGTHS = {"causal conv": conv, "train causal conv": trained(lambda tokens: prefill(tokens, is_packed=True))}
