import torch

from tests.kernels.work.helpers import empty, serve
from tilegym import ops
from tilegym.backend.training import Choice
from tilegym.ops._gradients.gemm import adapted_gate_forward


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


def gate(rank):
    shrunk, ups = empty(4096, 2 * rank).chunk(2, 1), empty(2, 2048, rank)
    operands = (empty(4096, 1024), *empty(2, 2048, 1024), shrunk[0], ups[0], shrunk[1], ups[1])
    adapted_gate_forward(Choice("cutile", False), *operands, "silu", [True, False])


WORK = {
    "lora in a trained gate": lambda: gate(16),
    "lora of rank 64 in a trained gate": lambda: gate(64),
    "lora on one row": lambda: both(1, 16),
    "lora on few rows": lambda: both(32, 16),
    "lora on many rows": lambda: shrink(1024, 16),
    "lora of a high rank": lambda: both(1024, 256, torch.float16),
    "lora in fp32": lambda: both(1024, 7, torch.float32),
}
CORE = ("lora on one row", "lora on many rows")
LENGTHS = {"lora": lambda n: both(n, 16)}
