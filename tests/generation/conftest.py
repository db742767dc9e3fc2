from unittest import mock

import pytest
import torch

from tests.helpers import ON_GPU
from tilegym.engine import graphs, memory, pool
from tilegym.engine.runner import Runner


@pytest.fixture
def small_pools(monkeypatch):
    """So that a short answer outgrows its pool. New memory is full of NaN, as old memory may be."""
    monkeypatch.setattr(memory, "HEADROOM_BYTES", 0)
    monkeypatch.setattr(memory, "SMALLEST_BYTES", 0)
    monkeypatch.setattr(
        pool, "torch", mock.Mock(wraps=torch, empty=lambda *x, **y: torch.empty(*x, **y).fill_(torch.nan))
    )


@pytest.fixture
def as_graphs(monkeypatch):
    """With no GPU, decoding still gets the layouts and the kept inputs of graphs. A replay runs the function again."""

    def graphed(runner, decoder, init=Runner.__init__):
        init(runner, decoder)
        runner.graphs_decodes = True

    if not ON_GPU:
        monkeypatch.setattr(graphs, "capture", lambda work, device: mock.Mock(replay=work))
        monkeypatch.setattr(Runner, "__init__", graphed)
