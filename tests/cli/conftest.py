import pytest

from tests.cli.helpers import row


@pytest.fixture
def results():
    """Format version 1, as users have it stored: a later version must still read exactly this."""
    return {
        "format": "tilegym-results",
        "version": 1,
        "created": "2026-01-01T00:00:00+00:00",
        "gpu": "Some GPU",
        "commit": None,
        "versions": {"tilegym": "0.1.0"},
        "ceilings": {"copy_tb_per_s": 3.0, "gemm_tflop_per_s": 700.0},
        "rows": [row("softmax/a", 10, slow=40, fast=20), row("matmul/a", 10, cublas=5), row("matmul/b", 10, cublas=45)],
    }
