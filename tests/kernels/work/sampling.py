import torch

from tests.kernels.work.helpers import empty, serve
from tilegym import ops


def filtered(top_k, top_p, rows=2, vocabulary=152064, dtype=torch.float32, **options):
    serve(ops.top_k_top_p, empty(rows, vocabulary, dtype=dtype), top_k, top_p, **options)


def limits_for_each_row(vocabulary=152064):
    limits = empty(2, dtype=torch.int64), empty(2, dtype=torch.float32)
    filtered(*limits, vocabulary=vocabulary, dtype=torch.bfloat16, min_tokens_to_keep=2)


def chosen(rows=2, vocabulary=152064, races=True):
    delays = empty(rows, vocabulary, dtype=torch.float32) if races else None
    serve(ops.choose_tokens, empty(rows, vocabulary), delays)


WORK = {
    "the repetition penalty": lambda: serve(
        ops.repetition_penalty, empty(2, 152064), empty(2, 512, dtype=torch.int64), 1.1
    ),
    "the best token": lambda: chosen(races=False),
    "a race": chosen,
    "a race of the largest vocabulary": lambda: chosen(vocabulary=2**19),
    "top-k and top-p": lambda: filtered(50, 0.8),
    "top-p": lambda: filtered(None, 0.8),
    "top-k of the largest vocabulary": lambda: limits_for_each_row(2**19),
    "top-k and top-p for each row": limits_for_each_row,
}
CORE = ("top-k and top-p", "the repetition penalty", "a race")
LENGTHS = {"top-k and top-p": lambda n: filtered(50, 0.8, n, 2000)}
