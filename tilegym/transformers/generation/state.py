"""What a model keeps between calls of `generate`: idle engines with their graphs, and why its last call was slow."""

import contextlib
import functools
import itertools
import re
import threading
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from tilegym.backend.selector import get_current_backend
from tilegym.engine.batch import bucket
from tilegym.engine.layers import Decoder
from tilegym.engine.rehearsal import rehearse
from tilegym.engine.runner import Runner
from tilegym.logger import get_logger
from tilegym.transformers.generation.obstacles import Obstacle
from tilegym.transformers.generation.reading import Traits, fingerprint, read_decoder, tensors_in

STATE = "_tilegym_fast_generate"  # on a model whose `generate` is ours
KEPT_ENGINES = 4  # one for each thread that calls at the same time
KEPT_BYTES = 2**29
KEPT_VARIANTS = 8

_variant_numbers = itertools.count()

_SLOW = "generate takes transformers' slower loop: %s. For the fast one, %s. Or patch with fast_generate=False."


class Stale(Exception):
    """The model has changed since this engine last served it, so the call has to start again."""


class Engine:
    """A runner, and what it knows of its model.

    Reading a large model takes nearly as long as a short prompt's pass. So a kept engine may first replay that pass,
    which is safe while the weights' memory is there, and `verify` while the GPU works.
    """

    def __init__(self, model: Any, state: "State") -> None:
        decoder = read_decoder(model)
        self.runner, self._state = Runner(decoder), weakref.ref(state)
        self.stream = _stream_on(self.runner.device)
        self._model, self.is_verified = model, True
        self._decoder: Decoder | None = decoder
        self._variants: list[tuple[object, int]] = []  # fingerprints with their numbers, the present one last
        self._adopt(decoder, fingerprint(decoder))

    def is_replayable(self) -> bool:
        has_weights = all(
            (x := storage()) is not None and x.data_ptr() == address for storage, address in self._storages
        )
        return has_weights and self.stream == _stream_on(self.runner.device)

    def verify(self) -> Decoder:
        if self._decoder is None:
            decoder = read_decoder(self._model)
            found = fingerprint(decoder)
            if found != self._variants[-1][0] or Traits.of(self._model, decoder) != self.traits:
                if self.runner.suits(decoder):
                    self._adopt(decoder, found)
                    self.is_verified = True
                raise Stale
            self._decoder, self.is_verified = decoder, True
        return self._decoder

    def _adopt(self, decoder: Decoder, found: object) -> None:
        """The graphs of earlier variants stay, for adapters that are switched back and forth."""
        known = next((number for own, number in self._variants if own == found), None)
        number = self.runner.variant = next(_variant_numbers) if known is None else known
        self._variants = [*(each for each in self._variants if each[1] != number), (found, number)][-KEPT_VARIANTS:]
        self.traits = Traits.of(self._model, decoder)
        # `model.cpu()` and the like free the weights' memory, and then what was kept beside it has to go too.
        drop = functools.partial(_drop_engines, self._state)
        storages = (tensor.untyped_storage() for tensor in tensors_in(decoder))
        self._storages = [(weakref.ref(storage, drop), storage.data_ptr()) for storage in storages]

    @contextlib.contextmanager
    def serving(self, model: Any) -> Iterator[None]:
        self._model, self.runner.read, self.is_verified = model, self.verify, self._decoder is not None
        try:
            yield
        finally:
            self._model = self._decoder = self.runner.read = None


class State:
    def __init__(self) -> None:
        self.idle: list[Engine] = []  # the least recently used first
        self._compiled: set[Hashable] = set()
        self.last_obstacle: str | None = None
        self._warned: set[str] = set()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model starts with nothing kept."""
        return State, ()

    def note(self, obstacle: Obstacle) -> None:
        """A call is taking the ordinary loop."""
        self.last_obstacle = str(obstacle)
        cause = re.sub(r"\d+", "", str(obstacle))  # whatever the layer or the length
        if cause not in self._warned:
            self._warned.add(cause)
            get_logger().warning(_SLOW, obstacle, obstacle.remedy)

    def compile_for(self, runner: Runner, rows: list[int], position: int = 0) -> None:
        """Compile the kernels for these counts of rows in parallel, unless that has been done."""
        # References would really run, on block tables so wide that they take tens of gigabytes.
        if runner.device.type != "cuda" or (backend := get_current_backend()) == "pytorch":
            return
        kinds = {count: (runner.device, runner.dtype, backend, bucket(count)) for count in rows}
        if new := [count for count in rows if kinds[count] not in self._compiled]:
            assert runner.read is not None
            rehearse(runner.read(), new, position)
            self._compiled.update(kinds.values())

    @contextlib.contextmanager
    def lend(self, model: Any) -> Iterator[Engine]:
        """A call that fails keeps nothing: its engine may be half made, and memory may be what it lacked."""
        with self._lock:
            engine = next((idle for idle in reversed(self.idle) if idle.is_replayable()), None)
            self.idle = [idle for idle in self.idle if idle is not engine]
        engine = engine or Engine(model, self)
        try:
            with engine.serving(model):
                yield engine
        except BaseException as error:
            if isinstance(error, Obstacle | Stale) and engine.is_verified:  # the engine itself is sound
                self._keep(engine)
                raise
            self.idle = []
            engine.runner.release()  # the traceback holds on to it
            raise
        self._keep(engine)

    def _keep(self, engine: Engine) -> None:
        engine.runner.memory.clear()
        with self._lock:
            self.idle = [*self.idle, engine][-KEPT_ENGINES:]
            left = KEPT_BYTES
            for idle in reversed(self.idle):
                if idle.runner.nbytes > left:
                    idle.runner.release()
                left -= idle.runner.nbytes


def state_of_model(model: Any) -> State:
    """One that is thrown away, if the model has been unpatched in the middle of a call."""
    return vars(model).get(STATE) or State()


def _stream_on(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def _drop_engines(reference: weakref.ref[State], _: object) -> None:
    if (state := reference()) is not None:
        state.idle = []
