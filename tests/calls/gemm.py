"""Products of many matrices, products of float8, and what prepares their operands."""

from tests.helpers import randn

FORWARD_ONLY = {"per_token_group_quant_fp8": lambda n: ((randn(2, n, 96), 64), {})}
