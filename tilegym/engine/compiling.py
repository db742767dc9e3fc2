"""Compiling the kernels of some work in parallel, before it is done."""

from collections.abc import Callable

from tilegym.backend.failures import is_compile_error
from tilegym.backend.launching import compile_ahead


def compile_together(work: Callable[[], object]) -> None:
    try:
        compile_ahead(work)
    except Exception as error:
        if not is_compile_error(error):  # which the real launch meets again, and can fall back from
            raise
