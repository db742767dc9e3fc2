"""Products of many matrices, products of float8, and what prepares their operands."""

from tests.kernels.work.helpers import empty, serve
from tilegym import ops

WORK = {"fp8 groups": lambda: serve(ops.per_token_group_quant_fp8, empty(64, 2048))}
CORE = ("fp8 groups",)
LENGTHS = {"fp8 groups": lambda n: serve(ops.per_token_group_quant_fp8, empty(n, 2048))}
