"""LayerNorm, the gated norm, activations and dropout."""

import torch

from tests.kernels.work.helpers import empty, serve, trained
from tilegym import ops


def layer_norm(rows, width=1152, dtype=torch.bfloat16, **options):
    x = empty(rows, width, dtype=dtype)
    serve(ops.layer_norm, x, -1, None, x[0], x[0], 1e-5, **options)


def dropout(rows, seed=1):
    serve(ops.dropout, empty(rows, 1001), seed)


def gated_norm(rows, width=128):
    x = empty(rows, width)
    serve(ops.gated_rms_norm, x, x, x[0], 1e-6)


def activations(rows):
    for op in (ops.gelu, ops.relu, ops.geglu):
        serve(op, empty(rows, 4608))


def other_norms():
    statistic = empty(64, dtype=torch.float32).detach()
    layer_norm(64, 100, torch.float32, mean=statistic, rstd=statistic)
    layer_norm(2, 30000)
    serve(ops.layer_norm, empty(2, 192, 784), 1, 2, empty(192), None, 1e-5)
    gated_norm(2, 5120)


WORK = {
    "train layer norm and dropout": trained(lambda: (layer_norm(64), dropout(16))),
    "train gated norm and activations": trained(lambda: (gated_norm(64), activations(64))),
    "train other norms": trained(other_norms),
}
CORE = ("train layer norm and dropout",)
LENGTHS = {
    "train layer norm and gated norm": trained(lambda n: (layer_norm(n, 128), gated_norm(n))),
    "dropout by length and seed": lambda n: dropout(n, seed=n << 40 | n),
}
