"""Seeing the dispatcher's choices: `explain` for one call, `record_calls` for a block of code."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tilegym._table import format_table
from tilegym.backend.implementation import Args, Options
from tilegym.backend.launching import state
from tilegym.backend.op import Observer, Op, observation, registry
from tilegym.backend.recording import without_plans
from tilegym.backend.selector import AUTO, ONLY_BY_NAME, get_current_backend


@dataclass(frozen=True)
class Candidate:
    """One backend's answer to a call, in an `Explanation`.

    Attributes:
        backend: its name.
        accepts: whether it can serve the call.
        reason: why it declines or, if it accepts, why "auto" prefers another; or None.

    Example:
        >>> [each.backend for each in tilegym.explain("softmax", torch.zeros(2)).candidates if each.accepts]
        ['pytorch']
    """

    backend: str
    accepts: bool
    reason: str | None


@dataclass(frozen=True)
class Explanation:
    """What `explain` returns. It prints as a table.

    Attributes:
        op: the op's name.
        requested: the backend that was asked for, or "auto".
        backend: the one that would serve the call, or None if the call would raise.
        candidates: each backend's answer.

    Example:
        >>> print(tilegym.explain("softmax", torch.zeros(2), backend="auto"))
        softmax: auto -> pytorch...
    """

    op: str
    requested: str
    backend: str | None
    candidates: tuple[Candidate, ...]

    def __str__(self) -> str:
        rows = [
            (
                c.backend,
                "chosen" if c.backend == self.backend else "accepts" if c.accepts else "declines",
                c.reason or "",
            )
            for c in self.candidates
        ]
        title = f"{self.op}: {self.requested} -> {self.backend or 'NotImplementedError'}"
        return f"{title}\n{format_table(('backend', 'answer', 'why'), rows)}"


class _Explained(Exception):
    """Carries the answer out of an op, once it has checked its arguments and before it computes."""


def explain(op: str | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Which backend would serve `op(*args, **kwargs)`, and why the others would not. No kernel runs.

    Args:
        op: an op, or its name.

    Returns:
        An `Explanation`, which prints as a table.

    Raises:
        TypeError, ValueError: the op is unknown, or refuses these arguments.
        RuntimeError: PyTorch is tracing.

    Example:
        >>> tilegym.explain(ops.softmax, torch.zeros(2), dim=0).backend  # a CPU tensor
        'pytorch'
    """
    name = op if isinstance(op, str) else getattr(op, "_tilegym_op_name", None)
    function = registry[name].function if name in registry else None
    if function is None:
        raise ValueError(f"op: expected a dispatched function or one of {sorted(registry)}, got {op!r}")
    try:
        with observing(_raise_explanation):
            function(*args, **kwargs)
    except _Explained as explained:
        return explained.args[0]
    raise RuntimeError("explain cannot run while PyTorch is tracing")


@contextlib.contextmanager
def record_calls() -> Iterator[Counter[tuple[str, str]]]:
    """Count this thread's eager calls within a `with` block.

    The block gets a `Counter` by `(op, backend that served it)`. Calls within it run without their plans, so do not
    time them.

    Example:
        >>> with tilegym.record_calls() as calls:
        ...     out = ops.softmax(torch.zeros(2))
        >>> calls
        Counter({('softmax', 'pytorch'): 1})
    """
    calls: Counter[tuple[str, str]] = Counter()
    outer = observation.observer

    def count(op: Op, backend: str | None, args: Args, options: Options) -> None:
        if state.start_compile is None:  # a call that only compiles ahead runs nothing
            calls[op.name, op.choose(backend, args, options).backend] += 1
        if outer is not None:
            outer(op, backend, args, options)

    with observing(count):
        yield calls


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    previous, observation.observer = observation.observer, observer
    try:
        with without_plans():
            yield
    finally:
        observation.observer = previous


def _raise_explanation(op: Op, backend: str | None, args: Args, options: Options) -> None:
    requested = get_current_backend() if backend is None else backend
    try:
        chosen = op.choose(backend, args, options, warn=False).backend
    except NotImplementedError:
        chosen = None
    candidates, measured = [], op.measured(args, options) if requested == AUTO else ()
    for name, refusal in op.refusals(args, options):
        reason = refusal
        if refusal is None and requested == AUTO and name != chosen:
            defers = op.implementations[name].defers
            reason = "it serves only where it is named" if name in ONLY_BY_NAME else op.compile_failure(name)
            if reason is None and chosen in measured:
                reason = f"{chosen} measured faster on calls like this"
            if reason is None and defers is not None:
                reason = defers(*args, **options)
        candidates.append(Candidate(name, refusal is None, reason))
    raise _Explained(Explanation(op.name, requested, chosen, tuple(candidates)))
