"""An op's implementations, and the choice between them for one call."""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tilegym._torch_internals import has_saved_tensor_hooks, is_in_backward, tree_map
from tilegym.backend import plug_ins, selector
from tilegym.backend.declaration import Declaration
from tilegym.backend.failures import failed, give_up_on
from tilegym.backend.implementation import REFERENCE, Args, Implementation, Options, needs_gradient
from tilegym.backend.launching import state
from tilegym.backend.plans import forget_plans, planned
from tilegym.backend.recording import forbid_plan, guarded, replayed
from tilegym.backend.selector import AUTO, BUILT_IN, ONLY_BY_NAME
from tilegym.backend.tracing import is_traced, run_while_tracing
from tilegym.backend.training import NO_BACKWARD, Choice, Training
from tilegym.logger import get_logger

Observer = Callable[["Op", str | None, Args, Options], None]


class _ThreadObserver(threading.local):
    def __init__(self) -> None:
        self.observer: Observer | None = None


observation = _ThreadObserver()
registry: dict[str, "Op"] = {}
_warned: set[tuple[str, str]] = set()


class Op:
    def __init__(self, name: str) -> None:
        self.name = name
        self.implementations: dict[str, Implementation] = {}
        self.ranking: tuple[Implementation, ...] = ()  # the order in which "auto" and a fallback ask
        self.fallback_backend = REFERENCE
        self.body: Implementation | None = None  # of a user's `dispatch`ed function: the last resort
        self.function: Callable[..., Any] | None = None  # what users call
        self.spells: tuple[Op, ...] = ()  # the ops that it is only another name for
        self.declaration: Declaration | None = None  # of a built-in op
        self._run_planned = planned(self._run_on)

    @property
    def declared(self) -> Declaration:
        assert self.declaration is not None
        return self.declaration

    @property
    def training(self) -> Training | None:
        return None if self.declaration is None else self.declaration.training

    def bucket(self, args: Args, options: Options) -> str | None:
        if self.declaration is None or self.declaration.buckets is None:
            return None
        return self.declaration.buckets.name(self.name, args, options)

    def measured(self, args: Args, options: Options) -> tuple[str, ...]:
        """The backends that a tuning table has for the call, fastest first."""
        if self.declaration is None or self.declaration.buckets is None:
            return ()
        return self.declaration.buckets.fastest_first(self.name, args, options)

    def add(self, implementation: Implementation) -> None:
        plug_ins.undo_on_failure(functools.partial(self._set_implementations, self.implementations))
        selector.known_backends.setdefault(implementation.backend)
        self._set_implementations(self.implementations | {implementation.backend: implementation})

    def _set_implementations(self, implementations: dict[str, Implementation]) -> None:
        self.implementations = implementations
        self.rank()
        forget_plans()

    def served_by(self) -> dict[str, Callable[..., Any]]:
        """The function that serves it, by backend."""
        functions = {}
        if self.spells and self.function is not None:
            first, *others = (op.served_by() for op in self.spells)
            functions = {backend: self.function for backend in first if all(backend in other for other in others)}
        return functions | {backend: found.function for backend, found in self.implementations.items()}

    def option_beyond(self, known: tuple[str, ...], options: Options) -> str | None:
        """The first option that a call sets and that is not `known`, for a kernel that has only those."""
        for name, default in self.declared.option_defaults.items():
            if name not in known and (options[name] is not None if default is None else options[name] != default):
                return name
        return None

    def rank(self) -> None:
        kernels = (backend for backend in BUILT_IN if backend != REFERENCE)
        order = dict.fromkeys([*kernels, self.fallback_backend, REFERENCE, *self.implementations])
        asked = (backend for backend in order if backend not in ONLY_BY_NAME or backend == self.fallback_backend)
        found = [self.implementations[backend] for backend in asked if backend in self.implementations]
        self.ranking = tuple(sorted(found, key=lambda implementation: not implementation.leads))

    def __call__(self, backend: str | None, args: Args, options: Options) -> Any:
        chosen = self.select(backend, args, options)
        if not chosen.opaque:
            return replayed(chosen.run, *args, **options)
        if is_traced():
            return self.declared.library_call(chosen.backend, _is_auto(backend), args, options)
        try:
            if needs_gradient(*args, *options.values()):
                assert self.training is not None
                return self.training.call(Choice(chosen.backend, _is_auto(backend)), *args, **options)
            return chosen.run(*args, **options)
        except Exception as error:
            is_noted = self.compile_failure(chosen.backend) is not None  # by one of its training ops
            if not (_is_auto(backend) and (is_noted or give_up_on(self.name, chosen.backend, error))):
                raise
        return self(backend, args, options)

    def select(self, backend: str | None, args: Args, options: Options) -> Implementation:
        """`choose`, for a call that is about to be made."""
        traced = is_traced()
        if traced or not selector.are_built_ins_loaded:
            selector.load_built_in_backends()
        if not traced and observation.observer is not None:
            observation.observer(self, backend, args, options)
        if not torch.compiler.is_compiling() and guarded(has_saved_tensor_hooks):  # as a checkpoint has
            replayed(selector.hold_for_recomputation)
        return self.choose(backend, args, options)

    def run(self, backend: str, is_auto: bool, args: Args, options: Options) -> Any:
        """Without gradients, on a backend that was chosen earlier: by a traced graph, or for a backward pass."""
        if not (is_auto and (self.name, backend) in failed):
            try:
                return self._run_planned(backend, *args, **options)
            except Exception as error:
                if not (is_auto and give_up_on(self.name, backend, error)):
                    raise
        with torch.no_grad():  # into the strides that the graph, or the backward pass, counts on
            return tree_map(Tensor.copy_, self.declared.results(*args, **options), self(AUTO, args, options))

    def _run_on(self, backend: str, /, *args: Any, **options: Any) -> Any:
        return self.implementations[backend].run(*args, **options)

    def train(self, backend: str, is_auto: bool, args: Args, options: Options) -> Any:
        """A graph that was traced without gradients may be run with them, so the backend is asked again."""
        if self.training is None or self.refusal(backend, args, options):
            return self.implementations[REFERENCE].run(*args, **options)
        return self.training.call(Choice(backend, is_auto), *args, **options)

    def compile_failure(self, backend: str) -> str | None:
        """Why "auto" passes over a backend that accepts the call."""
        stuck = [each.name for each in (self.training.ops if self.training else ()) if not each.next_backend()]
        causes = [failed[name, backend] for name in (self.name, *stuck) if (name, backend) in failed]
        return f"its kernel did not compile ({causes[0]})" if causes else None

    def gradient_refusal(self, backend: str, args: Args, options: Options) -> str | None:
        return NO_BACKWARD if self.training is None else self.training.refusal(backend, args, options)

    def forward(self, choice: Choice, *args: Any, **options: Any) -> Any:
        """Within `Training`: the ordinary forward kernel, for an op whose backward needs no statistics."""
        if is_traced():
            return self.declared.library_call(*choice, args, options)
        # A forward pass that fails to compile starts again on the next backend. A backward pass has to go on.
        return self.run(choice.backend, choice.is_auto and is_in_backward(), args, options)

    def choose(self, backend: str | None, args: Args, options: Options, warn: bool = True) -> Implementation:
        if not selector.are_built_ins_loaded:  # an op may ask this before any call has been made
            selector.load_built_in_backends()
        wanted = selector.get_current_backend() if backend is None else backend
        if wanted == AUTO:
            return self._fastest(args, options, skip=None)
        reason = self.refusal(wanted, args, options)
        if reason is None:
            return self.implementations[wanted]
        if backend is not None or _fallback_is_disabled():
            suffix = "" if backend is not None else " (DISABLE_FALLBACK is set)"
            raise NotImplementedError(f"{self.name}: backend {wanted!r} declines: {reason}{suffix}")
        fallback = self._fastest(args, options, skip=wanted)
        if warn:
            _warn_of_fallback(self.name, wanted, reason, fallback.backend)
        return fallback

    def refusal(self, backend: str, args: Args, options: Options) -> str | None:
        if backend not in BUILT_IN and (reason := _unavailable_reason(backend)):  # which loads a plug-in
            return reason
        implementation = self.implementations.get(backend)
        if implementation is not None:
            return implementation.refusal(args, options)
        selector.check_known(backend)
        return _unavailable_reason(backend) or "it has no implementation of this op"

    def refusals(self, args: Args, options: Options) -> Iterator[tuple[str, str | None]]:
        for backend in dict.fromkeys([*BUILT_IN, *self.implementations]):
            yield backend, self.refusal(backend, args, options)

    def _fastest(self, args: Args, options: Options, skip: str | None) -> Implementation:
        measured = self.measured(args, options)
        if measured and self.ranking[0].leads and not is_traced() and state.is_chained:
            # A table times each kernel alone, and so misses what this one gains in a chain by starting early.
            if (chosen := self.by_rule(args, options, skip)).leads:
                return chosen
            measured = tuple(backend for backend in measured if backend != self.ranking[0].backend)
        for backend in measured:
            is_there = backend in self.implementations or (backend not in BUILT_IN and _is_known(backend))
            if backend in ONLY_BY_NAME or (failed and _has_failed(self.name, backend)):
                continue
            if backend != skip and is_there and self.refusal(backend, args, options) is None:
                chosen = self.implementations[backend]
                if chosen.opaque or backend == REFERENCE or not _unavailable_reason(backend):
                    return chosen
        return self.by_rule(args, options, skip)

    def by_rule(self, args: Args, options: Options, skip: str | None) -> Implementation:
        """The choice of "auto" where nothing was measured."""
        deferred = None
        for candidate in self.ranking:
            if not candidate.opaque and candidate.backend != REFERENCE and _unavailable_reason(candidate.backend):
                continue  # a user's function for a backend that cannot run here; our own kernels say so themselves
            if failed and _has_failed(self.name, candidate.backend):
                continue
            if candidate.backend != skip and candidate.refusal(args, options) is None:
                if candidate.defers is None or candidate.defers(*args, **options) is None:
                    return candidate
                deferred = deferred or candidate
        last_resort = deferred or self.body
        if last_resort is None:
            reasons = "; ".join(f"{backend}: {reason}" for backend, reason in self.refusals(args, options))
            raise NotImplementedError(f"{self.name}: no backend can serve this call ({reasons})")
        return last_resort


def _is_auto(backend: str | None) -> bool:
    return (selector.get_current_backend() if backend is None else backend) == AUTO


def get_op(name: str) -> Op:
    if name not in registry:
        registry[name] = Op(name)
    return registry[name]


@run_while_tracing
def _has_failed(op: str, backend: str) -> bool:
    return registry[op].compile_failure(backend) is not None


@run_while_tracing
def _is_known(backend: str) -> bool:
    return selector.is_known(backend)


@run_while_tracing
def _unavailable_reason(backend: str) -> str | None:
    if backend not in BUILT_IN:
        forbid_plan("a plug-in may change its answer")
    return selector.unavailable_reason(backend)


@run_while_tracing
def _fallback_is_disabled() -> bool:
    return guarded(selector.environment_flag, "DISABLE_FALLBACK")


@run_while_tracing
def _warn_of_fallback(op: str, backend: str, reason: str, fallback: str) -> None:
    if (op, backend) not in _warned:
        _warned.add((op, backend))
        get_logger().warning("%s: backend %r declines (%s); falling back to %r", op, backend, reason, fallback)
