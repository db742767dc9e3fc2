"""Benchmarks of single ops in device time."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from tilegym.backend.implementation import tensors_in
from tilegym.backend.selector import BUILT_IN, ONLY_BY_NAME
from tilegym.bench.contest import Contest, Function
from tilegym.bench.peers import peers_of
from tilegym.bench.peers.registry import Peers
from tilegym.bench.timer import capture
from tilegym.cases import Case, quantized, sampling, untuned
from tilegym.testing.accuracy import as_tuple, exact_result

KERNEL_BACKENDS = ("cutile", "triton", "cuda", "tilecpp")
CUDA_ROWS = (
    "softmax/1024x151936",
    "attention/causal-b4-s4096",
    "attention/causal-b1-s16384",
    "attention/causal-d80-b2-s4096",
    "attention/causal-d96-b2-s4096",
    "attention/causal-b4-s4096-train",
    "attention/causal-d256-b2-s8192-train",
    "cross_entropy/2048x152064-train",
    "matmul/fp8-m8192-n8192-k8192",
    "w8a8_block_fp8_matmul/m8192-n8192-k8192",
    *(case.name for case in sampling.CASES if case.op == "choose_tokens"),
    *(case.name for case in quantized.CASES if case.op == "quantized_linear" or case.label.startswith("nf4")),
)
TILECPP_ROWS = (  # against `cutile`, whose designs they have
    "rms_norm/16384x3584",
    "rms_norm/262144x128",
    "softmax/16384x4096",
    "softmax/4096x32768",
    "softmax/1024x151936",
    "rope/b8-s2048-h28+4-d128",
    "matmul/m4096-n4096-k4096",
    "matmul/m8192-n8192-k8192",
    "attention/causal-b4-s4096",
    "attention/causal-b1-s16384",
    "attention/decode-b1-s8192",
    "attention/decode-b32-s8192",
    "attention/gemma2-b2-s8192",
    "fused_moe/t8192",
    "fused_moe/t16",
)
_ONLY_ROWS = {"cuda": CUDA_ROWS, "tilecpp": TILECPP_ROWS}


def is_measured_on(case: Case, backend: str) -> bool:
    return case.name in _ONLY_ROWS[backend] if backend in _ONLY_ROWS else case.on_triton or backend != "triton"


def device_contest(case: Case, backend: str) -> Contest:
    cache_bytes = torch.cuda.get_device_properties().L2_cache_size
    with torch.device("cuda"):
        inputs = arguments_of(case)
        # Enough sets that each has left the L2 cache when its turn comes again, even for a peer that works in place.
        sets = math.ceil(4 * cache_bytes / sum(x.nbytes for x in tensors_in(*inputs)))
        input_sets = [arguments_of(case) for _ in range(min(sets, 64))]  # without `inputs`: an op may change its own

    def result_of(function: Function) -> Any:
        copies = (x.clone() if torch.is_tensor(x) else x for x in inputs)  # some peers work in place
        return run_case(case, function, *(inputs if case.measures_memory else copies))

    return Contest(
        case.name,
        backend,
        functools.partial(case.call, backend=backend),
        _peers(case, backend, result_of),
        result_of,
        exact=_exact(case, inputs),
        pytorch=result_of(functools.partial(case.call, backend="pytorch")),
        batch_of=lambda function: capture([functools.partial(run_case, case, function, *args) for args in input_sets]),
        rounds=40 if case.measures_memory else 100,
        bytes=case.bytes,
        flops=case.flops,
        resident_bytes=0 if case.measures_memory else None,
    )


def pytorch_peers(case: Case) -> Peers:
    return {name: peer for name, peer in peers_of(case).items() if name != "liger"}


def _peers(case: Case, backend: str, result_of: Callable[[Function], Any]) -> Peers:
    if case in untuned.UNTUNED:
        return pytorch_peers(case)
    if backend == "tilecpp":
        return {"cutile": lambda: functools.partial(case.call, backend="cutile")}
    if backend != "auto":
        return peers_of(case, backend)
    names = [name for name in _accepting_backends(case, result_of) if name not in ONLY_BY_NAME]
    return {name: functools.partial(functools.partial, case.call, backend=name) for name in names}


def _accepting_backends(case: Case, result_of: Callable[[Function], Any]) -> list[str]:
    """Those of tilegym's own that would serve the case, with the inputs that `result_of` gives it."""
    found: list[str] = []

    def ask(*inputs: Any) -> Any:
        found.extend(x.backend for x in case.explain(*inputs).candidates if x.accepts and x.backend in BUILT_IN)
        return case.call(*inputs, backend="pytorch")

    result_of(ask)
    return found


def arguments_of(case: Case) -> tuple[Any, ...]:
    """In training, the gradients of the results come first. A loss's is 1."""
    inputs = case.make()
    if not case.trained:
        return inputs
    results = as_tuple(case.call(*inputs, backend="pytorch"))
    return *(torch.randn_like(x) if x.ndim else torch.ones_like(x) for x in results), *inputs


def run_case(case: Case, function: Function, *arguments: Any) -> Any:
    """In training, the inputs' gradients and then the results."""
    if not case.trained:
        return function(*arguments)
    count = case.results
    inputs = [x.detach().requires_grad_() if i in case.trained else x for i, x in enumerate(arguments[count:])]
    with torch.enable_grad():
        results = as_tuple(function(*inputs))
    gradients = torch.autograd.grad(results, [inputs[i] for i in case.trained], arguments[:count])
    return *gradients, *(result.detach() for result in results)


def _exact(case: Case, inputs: tuple[Any, ...]) -> Any:
    def reference(*arguments: Any, backend: str) -> Any:
        return run_case(case, functools.partial(case.call, backend=backend), *arguments)

    if not case.is_checked_by_row:
        return exact_result(reference, *inputs)
    rows = [exact_result(reference, *row) for row in zip(*(x.split(1) for x in inputs), strict=True)]
    return tuple(map(torch.cat, zip(*rows, strict=True)))
