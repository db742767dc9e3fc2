"""How a kernel backend registers its launchers with the dispatcher, and says where it can run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilegym.backend.implementation import Declines, KernelImplementation, tensors_in
from tilegym.backend.op import get_op
from tilegym.backend.selector import environment_flag
from tilegym.backend.tracing import F, run_while_tracing
from tilegym.backend.training import get_training_op
from tilegym.kernels.devices import has_stand_in

_gpu_checks: dict[str, Callable[[int], str | None]] = {}
_gpu_problems: dict[tuple[str, int], str | None] = {}


class KernelBackend:
    """`needs` names its hardware. `check_gpu` says why it cannot run on the GPU of that index, or gives None."""

    def __init__(self, name: str, needs: str, check_gpu: Callable[[int], str | None]) -> None:
        switch = f"TILEGYM_DISABLE_{name.upper()}"
        self.name, self._needs = name, needs
        self._disabled = f"{switch} is set" if environment_flag(switch) else None
        _gpu_checks[name] = check_gpu

    def implements(
        self,
        op: str,
        *,
        declines: Declines | None = None,
        defers: Declines | None = None,
        experimental: bool = False,
        leads: bool = False,
    ) -> Callable[[F], F]:
        """Register a launcher. The other functions take the op's arguments too; `Implementation` says what they do."""
        name, disabled = self.name, self._disabled

        def declines_call(leading: Any, *args: Any, **options: Any) -> str | None:
            first = leading if isinstance(leading, Tensor) else tensors_in(leading)[0]
            if disabled:
                return disabled
            if first.is_cuda:
                if problem := _gpu_problem(name, first.get_device()):
                    return problem
            elif first.is_meta or not has_stand_in(name):
                return f"the tensors are on {first.device.type}, not on a GPU"
            if first.dtype == torch.float64:
                return "it has no float64 kernels"
            return None if declines is None else declines(leading, *args, **options)

        def decorate(launcher: F) -> F:
            served = get_op(op)
            implementation = KernelImplementation(served.gradient_refusal, name, launcher, declines_call, defers)
            implementation.is_experimental, implementation.leads = experimental, leads
            served.add(implementation)
            return launcher

        return decorate

    def implements_training_op(self, launcher: F) -> F:
        """Register a launcher for the training op whose name it has; `ops/_gradients` declares those."""
        get_training_op(launcher.__name__).launchers[self.name] = launcher
        return launcher

    def unavailable_reason(self) -> str | None:
        if self._disabled or has_stand_in(self.name):
            return self._disabled
        if torch.version.cuda is None and torch.version.hip is None:
            return f"this PyTorch is not a GPU build; it needs one, and {self._needs}"
        if not torch.cuda.is_available():
            return f"PyTorch finds no GPU; it needs {self._needs}"
        problems = [_gpu_problem(self.name, index) for index in range(torch.cuda.device_count())]
        return None if None in problems else problems[0]


def forget_gpu_problems() -> None:
    _gpu_problems.clear()


@run_while_tracing
def _gpu_problem(backend: str, index: int) -> str | None:
    if (backend, index) not in _gpu_problems:
        _gpu_problems[backend, index] = _gpu_checks[backend](index)
    return _gpu_problems[backend, index]
