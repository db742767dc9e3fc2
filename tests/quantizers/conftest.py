import pytest

import tilegym


@pytest.fixture
def reference():
    """Where the backend is chosen by name, quantised layers are ours even on a CPU."""
    with tilegym.use_backend("pytorch"):
        yield
