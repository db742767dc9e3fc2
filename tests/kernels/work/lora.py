import torch

from tests.kernels.work.helpers import empty, serve
from tilegym import ops
from tilegym.backend.training import Choice
from tilegym.ops._gradients.gemm import adapted_gate_forward
from tilegym.ops._gradients.lora import lora_matrix_gradients, lora_narrow, lora_widen


def shrink(rows, rank, dtype=torch.bfloat16):
    downs = list(empty(2, rank, 1536, dtype=torch.float32))
    serve(ops.lora_shrink, empty(rows, 1536, dtype=dtype), downs, part_features=1024, norm_weight=empty(1536))


def expand(rows, rank, dtype=torch.bfloat16):
    parts, ups = empty(2, rows, 2 * rank, dtype=torch.float32), list(empty(2, 512, rank, dtype=torch.float32))
    options = {"gains": [empty(512), None], "numbers": [0, 1], "choices": empty(rows, dtype=torch.int32)}
    serve(ops.lora_expand, parts, ups, list(empty(2, rows, 512, dtype=dtype)), activation="silu", **options)


def both(*sizes):
    shrink(*sizes)
    expand(*sizes)


def gate(rank, dtype=torch.bfloat16):
    shrunk, ups = empty(4096, 2 * rank).chunk(2, 1), empty(2, 2048, rank, dtype=dtype)
    operands = (empty(4096, 1024), *empty(2, 2048, 1024), shrunk[0], ups[0], shrunk[1], ups[1])
    adapted_gate_forward(Choice("cutile", False), *operands, "silu", [True, False])


def thin_products(rows, rank, dtype=torch.bfloat16, has_dropout=False, bases=0):
    weight = empty(512, 1536, dtype=dtype)
    choice, x, grads = Choice("cutile", False), empty(rows, 1536, dtype=dtype), list(empty(2, rows, 512, dtype=dtype))
    down, up = empty(rank, 1536, dtype=torch.float32), empty(512, rank, dtype=torch.float32)
    masks, nothing = [empty(rows, 1536, dtype=torch.uint8) if has_dropout else None] * 2, [None] * 2
    shrunk = lora_narrow(choice, [x, x], masks, [down, down], [2.0, 2.0])
    lora_widen(choice, shrunk, nothing, [up, up], [empty(512), None], [rows], [x, x][:bases], [weight, weight][:bases])
    grad_shrunk = lora_narrow(choice, grads, nothing, [up.T, up.T], [2.0, 2.0])
    lora_matrix_gradients(choice, x, masks, shrunk, grads, grad_shrunk, [down, up] * 2, [True] * 4)
    lora_widen(
        choice, grad_shrunk, masks, [down.T, down.T], [None], [rows], grads[:bases], [weight.T, weight.T][:bases]
    )


WORK = {
    "lora with its base products": lambda: thin_products(4096, 16, bases=2),
    "lora in fp32 in a trained gate": lambda: gate(16, torch.float32),
    "lora in training": lambda: thin_products(4096, 16),
    "lora of a high rank with dropout": lambda: thin_products(4096, 128, torch.float16, has_dropout=True),
    "lora of an odd rank in training, in fp32": lambda: thin_products(100, 5, torch.float32, has_dropout=True),
    "lora in a trained gate": lambda: gate(16),
    "lora of rank 64 in a trained gate": lambda: gate(64),
    "lora on one row": lambda: both(1, 16),
    "lora on few rows": lambda: both(32, 16),
    "lora on many rows": lambda: shrink(1024, 16),
    "lora of a high rank": lambda: both(1024, 256, torch.float16),
    "lora in fp32": lambda: both(1024, 7, torch.float32),
}
CORE = ("lora in training", "lora on one row", "lora on many rows")
LENGTHS = {"lora": lambda n: both(n, 16), "lora in training": lambda n: thin_products(n, 16)}
