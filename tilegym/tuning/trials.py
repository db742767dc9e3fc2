"""The worker's side of tuning: running one case on a backend with given configs, checking it and timing it."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilegym.backend import get_available_backends
from tilegym.backend.implementation import Args, Options
from tilegym.backend.inspection import observing
from tilegym.backend.launching import compile_ahead
from tilegym.backend.op import Op
from tilegym.backend.plans import forget_plans
from tilegym.backend.selector import ONLY_BY_NAME
from tilegym.bench.contest import Contest, Function
from tilegym.bench.kernels import device_contest
from tilegym.bench.timer import host_us, time_in_turns
from tilegym.cases import Case
from tilegym.configs import Gpu
from tilegym.configs.rules import Axis, Rule
from tilegym.testing import poisoned_allocations
from tilegym.tuning.workloads import Request

Configs = Mapping[str, Any]  # by a rule's key; the other rules answer as they would for a user
Contender = tuple[str, Configs]


@dataclass(frozen=True)
class Knob:
    """A question that a call asked of a rule."""

    key: str
    default: Any
    stored: Any  # what the tables say now
    axes: Sequence[Axis]


@dataclass(frozen=True)
class Survey:
    bucket: str | None
    knobs: dict[str, list[Knob]]  # of each backend that accepts the case; the one that the rules prefer is first


class Trials:
    def __init__(self, request: Request) -> None:
        self._cases = request.cases()
        self._open: tuple[int, Contest] | None = None
        torch.set_grad_enabled(False)
        torch.autograd.set_multithreading_enabled(False)  # `compile_ahead` holds for this thread alone

    def is_sound(self) -> bool:
        """After a fault, every later CUDA call of the process fails. After a failed capture, every random draw does."""
        try:
            torch.rand(1, device="cuda")
            torch.cuda.synchronize()
        except Exception:
            return False
        return not torch.cuda.is_current_stream_capturing()

    def survey(self, index: int) -> Survey:
        case, contest = self._cases[index], self._contest(index)
        bucket, backends = self._ask_dispatcher(case, contest)
        asked: dict[str, dict[str, Knob]] = {backend: {} for backend in backends}

        def run_each() -> None:
            for backend in backends:
                _answer_with({}, asked[backend])
                with contextlib.suppress(Exception):  # it shows in that backend's own trial
                    contest.result_of(functools.partial(case.call, backend=backend))

        with contextlib.suppress(Exception):
            compile_ahead(run_each)
        return Survey(bucket, {backend: list(knobs.values()) for backend, knobs in asked.items()})

    def compile(self, index: int, contenders: Sequence[Contender]) -> None:
        """All at once. What fails to compile shows in its own trial."""
        contest = self._contest(index)

        def run_each() -> None:
            for contender in contenders:
                contest.result_of(self._function(index, contender))

        with contextlib.suppress(Exception):
            compile_ahead(run_each)

    def race(self, index: int, contenders: Sequence[Contender], rounds: int) -> list[float]:
        """Each one's µs on the device, in turns. One that is wrong raises."""
        contest, functions = self._contest(index), [self._function(index, contender) for contender in contenders]
        for function in functions:
            with poisoned_allocations():  # or a kernel that writes nothing could pass on the last one's result
                result = contest.result_of(function)
            if fault := contest.fault_of(result):
                raise ValueError(f"wrong result: {fault}")
        batches = {str(number): contest.batch_of(function) for number, function in enumerate(functions)}
        return [timing.median_us for timing in time_in_turns(batches, rounds, contest.clock).values()]

    def host_time(self, index: int, backend: str) -> float:
        """The µs that the host spends in one call, made as a user's would be."""
        function, Rule.trial = functools.partial(self._cases[index].call, backend=backend), None
        forget_plans()
        times: list[float] = []

        def timed(*inputs: Any) -> Any:
            times.extend(host_us(lambda: function(*inputs)) for _ in range(10))
            return function(*inputs)

        self._contest(index).result_of(timed)
        return min(times)

    def make_contest(self, case: Case) -> Contest:
        torch.cuda.empty_cache()
        return device_contest(case, "pytorch")

    def _contest(self, index: int) -> Contest:
        if self._open is None or self._open[0] != index:
            self._open = None
            torch.manual_seed(0)
            self._open = index, self.make_contest(self._cases[index])
        return self._open[1]

    def _function(self, index: int, contender: Contender) -> Function:
        """Its configs stay in force after it returns, for its backward pass."""
        backend, configs = contender

        def call(*inputs: Any) -> Any:
            _answer_with(configs, {})
            return self._cases[index].call(*inputs, backend=backend)

        return call

    def _ask_dispatcher(self, case: Case, contest: Contest) -> tuple[str | None, list[str]]:
        answers = []

        def observe(op: Op, backend: str | None, args: Args, options: Options) -> None:
            accepting = [name for name, refusal in op.refusals(args, options) if refusal is None]
            accepting = [name for name in accepting if name not in ONLY_BY_NAME]
            answers.append((op.bucket(args, options), [op.by_rule(args, options, None).backend, *accepting]))

        get_available_backends()  # which loads the plug-ins
        with observing(observe):
            contest.result_of(functools.partial(case.call, backend="pytorch"))
        bucket, backends = answers[0]
        return bucket, list(dict.fromkeys(backends))


def _answer_with(configs: Configs, asked: dict[str, Knob]) -> None:
    def answer(rule: Rule, gpu: Gpu, arguments: tuple[Any, ...]) -> Any:
        key = rule.key(arguments)
        knob = asked.setdefault(key, Knob(key, rule.default(gpu, *arguments), rule.look_up(gpu, *arguments), rule.axes))
        return configs.get(key, knob.stored)

    Rule.trial = answer
    forget_plans()
