from tests.kernels.work.helpers import empty, serve, trained
from tilegym import ops
from tilegym.ops._gradients import rope_joined


def rope(tokens):
    heads, table = empty(1, tokens, 8, 128).transpose(1, 2), empty(1, tokens, 128).detach()
    serve(ops.rope, heads, heads, table, table)


def joined(tokens):
    parts = rope_joined.project(empty(2, tokens, 16), empty(2048, 16), None, [1536, 256, 256])
    q, k, _ = (part.unflatten(2, (-1, 128)).transpose(1, 2) for part in parts)
    table = empty(1, tokens, 128).detach()
    serve(ops.rope, q, k, table, table)


ON_TRITON = True
WORK = {
    "rope": lambda: rope(64),
    "train rope": trained(lambda: rope(64)),
    "train joined rope": trained(lambda: joined(64)),
}
CORE = ("train rope",)
LENGTHS = {"rope": rope, "train rope": trained(rope)}
