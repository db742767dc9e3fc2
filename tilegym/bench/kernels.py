"""The contests of single ops, on the device's clock and on the host's."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F

from tilegym import ops
from tilegym.bench.contest import Contest, Function
from tilegym.bench.peers import peers_of
from tilegym.bench.timer import capture, host_us, repeated
from tilegym.cases import Case, rows
from tilegym.testing.accuracy import exact_result

HOST_ROW = "rms_norm/host"


def device_contest(case: Case, backend: str) -> Contest:
    cache_bytes = torch.cuda.get_device_properties().L2_cache_size
    with torch.device("cuda"):
        inputs = case.make()
        # Enough sets that each has left the L2 cache when its turn comes again, even for a peer that works in place.
        sets = math.ceil(4 * cache_bytes / sum(x.nbytes for x in inputs if torch.is_tensor(x)))
        input_sets = [inputs, *(case.make() for _ in range(min(sets, 64) - 1))]

    def result_of(function: Function) -> Any:
        return function(*(x.clone() if torch.is_tensor(x) else x for x in inputs))  # some peers work in place

    return Contest(
        case.name,
        backend,
        functools.partial(case.call, backend=backend),
        peers_of(case),
        result_of,
        exact=exact_result(case.call, *inputs),
        pytorch=case.call(*inputs, backend="pytorch"),
        batch_of=lambda function: capture([functools.partial(function, *args) for args in input_sets]),
        rounds=100,
        bytes=case.bytes,
        flops=case.flops,
    )


def host_contest(backend: str) -> Contest:
    """A norm so small that the GPU waits for Python, as it does in decoding."""
    case = rows.rms_norm(1, 3584)
    with torch.device("cuda"):
        inputs = case.make()
    return Contest(
        HOST_ROW,
        backend,
        functools.partial(ops.rms_norm, backend=backend),
        {"pytorch": lambda: F.rms_norm},
        lambda function: function(*inputs),
        exact=exact_result(case.call, *inputs),
        pytorch=case.call(*inputs, backend="pytorch"),
        batch_of=lambda function: repeated(functools.partial(function, *inputs), 200),
        rounds=100,
        clock=host_us,
    )
