import pytest

from tests.tilecpp_backend.calls import CALLS
from tilegym import testing
from tilegym.backend.selector import unavailable_reason


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_it_serves_the_call_and_matches_the_reference(name):
    if reason := unavailable_reason("tilecpp"):
        pytest.skip(reason)
    op, args, options = CALLS[name]()
    with testing.poisoned_allocations():
        testing.assert_matches_reference(op, *args, **options, backend="tilecpp")
