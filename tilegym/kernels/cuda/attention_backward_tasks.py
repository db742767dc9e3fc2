"""How attention's backward pass is cut into tasks. `attention_backward_tasks.cuh` says what shares and bands are."""

import functools

from tilegym.kernels.shared.operands import cdiv

KEYS = 128  # in a task

_MOST_SHARES, _BAND = 12, 8
_BANDS_PAY_FROM = 3.5  # tasks for each block. With fewer, taking the longest first counts for more than the L2 cache
# Estimates, in steps: starting and ending a task, storing its parts in fp32, and adding those up.
_TASK_COST, _STORING_COST, _ADDING_COST = 2, 2, 2


@functools.lru_cache(maxsize=1024)
def schedule_for(problem: tuple[int, ...], step: int, at_once: int) -> tuple[int, int]:
    """The shares and the band that complete a `Problem`, for steps of so many queries and so many tasks at once."""
    batch, kv_heads, group, queries, keys, shift = problem
    key_tiles = batch * kv_heads * cdiv(keys, KEYS)
    most = group * cdiv(queries, step)  # the steps of the first keys, and of the last
    fewest = group * cdiv(min(max(queries + shift - keys + KEYS, 0), queries), step)

    def duration(shares: int) -> float:
        overhead, waves = _TASK_COST + _STORING_COST * (shares > 1), shares * key_tiles / at_once
        longest, mean = cdiv(most, shares) + overhead, (most + fewest) / 2 / shares + overhead
        # Short tasks fill the gaps that long ones leave. Equal ones run in whole waves.
        busy = mean * (waves if 2 * fewest <= most else cdiv(shares * key_tiles, at_once))
        return max(longest, busy) + _ADDING_COST * waves * (shares > 1)

    shares = min(range(1, _MOST_SHARES + 1), key=duration)
    return shares, _BAND if shares * key_tiles >= _BANDS_PAY_FROM * at_once else 1
