"""A scheduler that keeps up with its model, which a trainer may update, move or hook while the manager lives."""

import bisect
from typing import Any

import torch
from torch import Tensor

from tilegym.engine.runner import Runner
from tilegym.engine.scheduler import Choose, Scheduler
from tilegym.transformers.batching.settings import check_settings, configure
from tilegym.transformers.generation.changes import Snapshot
from tilegym.transformers.generation.reading import fingerprint, read_decoder
from tilegym.transformers.generation.state import state_of_model

LONGEST = 2**31 - 1  # tokens

_SAMPLED_VALUES = 64  # of each weight


class Service:
    """To transformers it is also the `cache`, whose methods come last."""

    scheduler: Scheduler
    vocabulary: int
    _runner: Runner

    def __init__(self, model: Any, settings: Any, choose: Choose) -> None:
        self._model, self._settings, self._choose = model, settings, choose
        self._fingerprint: object = None
        self._snapshot: Snapshot | None = None
        self._sample, self._rows = torch.empty(0), 0
        self._read()

    def catch_up(self) -> None:
        """Before new requests join. It raises an `Obstacle` if the engine can no longer stand in for the model."""
        if self._snapshot is None or self._snapshot.is_outdated() or self._have_values_changed():
            self.let_go(forgets=True)
        if self._runner.read is None:
            self._read()

    def let_go(self, forgets: bool) -> None:
        """Hold no weight until `catch_up`. If it `forgets`, no prefix from before will be shared."""
        self._runner.read = None
        if forgets:
            self._snapshot = None
            self.scheduler.forget_prefixes()

    def compile(self) -> None:
        state_of_model(self._model).compile_for(self._runner, [2**power for power in range(self._rows.bit_length())])

    def can_hold_request(self, length: int) -> bool:
        return self.scheduler.can_hold(length)

    @property
    def max_single_request_tokens(self) -> int:
        return bisect.bisect(range(1, LONGEST), False, key=lambda length: not self.can_hold_request(length))

    def compute_free_capacity(self) -> float:
        return 1 - max(pool.used / pool.room for pool in self._runner.memory.pools)

    def release_memory(self) -> int:
        held = self._runner.nbytes
        self.scheduler.release()
        return held

    def _read(self) -> None:
        decoder = read_decoder(self._model)
        check_settings(self._settings, decoder)
        if self._snapshot is None:
            self._snapshot = Snapshot(self._model)
            self._have_values_changed()
        if self._fingerprint != (new := fingerprint(decoder)):
            old = None if self._fingerprint is None else self.scheduler
            if old is not None:
                old.release()
            self._runner, self._fingerprint, self.vocabulary = Runner(decoder), new, decoder.vocabulary
            limits = configure(self._runner, self._settings)
            self.scheduler, self._rows = Scheduler(self._runner, self._choose, limits), limits.rows
            if old is not None:
                self.scheduler.take_over(old)
        self._runner.read = lambda: decoder

    def _have_values_changed(self) -> bool:
        """A fused optimizer, or a write through `.data`, leaves no other trace."""
        assert self._snapshot is not None
        weights = (x.detach() for x in self._snapshot.weights if x.device == self._model.device and x.is_contiguous())
        old, self._sample = self._sample, torch.cat([_sample_of(x) for x in weights]).cpu()
        return not torch.equal(old, self._sample)


def _sample_of(weight: Tensor) -> Tensor:
    if weight.itemsize == 1:  # float8 can be joined with no other dtype
        weight = weight.view(torch.uint8)
    return weight.view(-1)[:: weight.numel() // _SAMPLED_VALUES + 1]
