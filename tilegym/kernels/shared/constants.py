"""Numbers that the kernels of every language need."""

import math

import torch

LOG2_E = math.log2(math.e)
LN_2 = math.log(2)
LOWEST = torch.finfo(torch.float32).min  # a finite maximum to start from, so that a run of -inf gives 0 and not NaN
VANISHING = -200.0  # a power of 2 that is 0 in fp32, but finite, so that 0 times it is 0
WIDEST_GAP = (
    120.0  # between the log2s of two probabilities; past it the smaller counts for nothing, and 2^gap overflows
)
TINY_GATE = 2.0**-60  # as good as zero in a sum, but a product with it can be divided by it again

FLOAT32_MAX = -LOWEST
E2M1_MAX = 6.0
TIE_LIFT = 64.0  # adding it drops a quotient's last bits, so that a tie which a reciprocal missed is a tie again
E4M3_MAX = 448.0
E4M3_NAN = 0x7F
SMALLEST_SCALE = 2.0**-126  # of a group of float8: the smallest normal fp32, whose reciprocal is finite
SINKHORN_ROUNDS = 20
L2_NORM_EPS = 1e-6  # of the delta rule's queries and keys

GELU_TANH_SCALE = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715
NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)
SQRT_HALF = math.sqrt(0.5)
# erfc(z) = t * exp(polynomial(t) - z * z) for t = 1 / (1 + z / 2), within 1.2e-7 of its value (Numerical Recipes).
ERFC_POLYNOMIAL = (
    0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807,
    -0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223,
)  # fmt: skip
