"""The numbers of Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).

It turns a counter of four 32-bit words and a key of two into four random words. Dropout's key is its seed, and element
i takes word `i % 4` of counter `i // 4`. It is dropped if that word's top 24 bits, as a fraction, are below p.
"""

import math

ROUNDS = 10
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
WORD = 2**32 - 1
UNUSED_BITS = 8


def threshold_and_scale(p: float) -> tuple[int, float]:
    """The least top bits of an element that dropout keeps, and that element's factor."""
    return math.ceil(p * 2 ** (32 - UNUSED_BITS)), 1 / (1 - p) if p < 1 else 0.0
