import pytest

from tilegym.transformers.generation import rings, session


@pytest.fixture
def small_rings(monkeypatch):
    """So that a short answer outgrows its cache."""
    monkeypatch.setattr(rings, "GROWTH", 16)
    monkeypatch.setattr(session, "HEADROOM", 2)
