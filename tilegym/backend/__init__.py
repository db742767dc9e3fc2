"""The dispatcher: a registry of implementations per op and backend, and the choice between them."""

from tilegym.backend.dispatcher import (
    dispatch,
    get_available_backends_for_op,
    get_registry_info,
    has_backend_impl,
    print_registry_info,
    register_impl,
)
from tilegym.backend.inspection import Candidate, Explanation, explain, record_calls
from tilegym.backend.selector import (
    assert_backend_available,
    get_available_backends,
    get_available_triton_backend,
    get_current_backend,
    is_backend_available,
    set_backend,
    use_backend,
)

__all__ = [
    "Candidate",
    "Explanation",
    "assert_backend_available",
    "dispatch",
    "explain",
    "get_available_backends",
    "get_available_backends_for_op",
    "get_available_triton_backend",
    "get_current_backend",
    "get_registry_info",
    "has_backend_impl",
    "is_backend_available",
    "print_registry_info",
    "record_calls",
    "register_impl",
    "set_backend",
    "use_backend",
]
