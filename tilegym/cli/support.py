"""Which backend has which op, read from the registry: for `tilegym info`, and as the page docs/support.md."""

from collections.abc import Iterable, Sequence

from tilegym import compat, ops
from tilegym._files import BadInput
from tilegym.backend import has_backend_impl, selector
from tilegym.backend.op import registry

PAGE_COMMAND = "tilegym info --markdown > docs/support.md"

LEGEND = {
    "fwd+bwd": "kernels for both passes",
    "fwd": "a forward kernel; a call that needs gradients goes to another backend, or unpacks a quantised weight",
    "yes": "a PyTorch function, which autograd follows",
    "*": "experimental: its tiles have not been tuned on a GPU",
}


def support_rows(backends: Sequence[str]) -> list[tuple[str, ...]]:
    return [(name, *(_support(name, backend) for backend in backends)) for name in sorted(ops.__all__)]


def support_page() -> str:
    """The same on every machine: it has the built-in backends alone, whether or not they can run."""
    for backend in selector.BUILT_IN:
        if isinstance(problem := selector.load(backend), str):
            raise BadInput(f"cannot list the {backend} backend's kernels: {problem}")
    rows = [(f"`{name}`", *cells) for name, *cells in support_rows(list(selector.BUILT_IN))]
    spellings = [(f"`{name}`", _spelled(name)) for name in sorted(compat.__all__) if name in registry]
    sections = (
        "# Ops by backend",
        f"`{PAGE_COMMAND}` writes this page from the registry.\n"
        "A kernel may still decline a call, and `tilegym.explain` then says why; see [Backends](backends.md).\n"
        "[`tilecpp`](tilecpp.md) serves only where it is named.",
        _markdown(("Op", *selector.BUILT_IN), rows),
        _markdown(("Mark", "Meaning"), ((f"`{mark}`", meaning) for mark, meaning in LEGEND.items())),
        "## NVIDIA's spellings",
        "Each runs on the backends that have all of its ops. [Migration](migration.md) lists the differences.",
        _markdown(("Name", "Runs"), spellings),
    )
    return "\n\n".join(sections)


def _support(name: str, backend: str) -> str:
    if not has_backend_impl(name, backend):
        return "-"
    op = registry[name]
    implementation = op.implementations[backend]
    if not implementation.opaque:
        return "yes"
    trains = op.training is not None and op.training.has_kernels_on(backend)
    return ("fwd+bwd" if trains else "fwd") + ("*" if implementation.is_experimental else "")


def _spelled(name: str) -> str:
    spells = registry[name].spells
    return ", ".join(_spelled(op.name) for op in spells) if spells else f"`{name}`"


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join((lines[0], "|---" * len(header) + "|", *lines[1:]))
