import pytest

from tests.tuning.helpers import GPU
from tilegym.configs import tables
from tilegym.logger import warn_once
from tilegym.ops import _buckets


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    """An empty cache, and no shipped table."""
    monkeypatch.setenv("TILEGYM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tables, "SHIPPED", tmp_path / "shipped")
    warn_once.cache_clear()
    tables.reload()
    yield
    monkeypatch.undo()
    tables.reload()


@pytest.fixture
def named_gpu(monkeypatch):
    """Every device, the CPU too, has the tables of `GPU`."""
    monkeypatch.setattr(_buckets, "name_and_arch", lambda _: (GPU, 90))
