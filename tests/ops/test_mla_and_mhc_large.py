"""Tensors past 2^31 elements. The last rows must equal those rows computed alone."""

import pytest
import torch

from tests.helpers import cutile_only, randn
from tests.ops.test_large import ROWS, assert_ends_match, huge
from tilegym import ops

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("kernels"), cutile_only]


def test_mla():
    q, qpe = huge(16385, 16, 64, 128), huge(16385, 16, 64, 64)
    indices = torch.randint(64, (16385, 64, 1, 16), device="cuda")
    assert_ends_match(lambda q, qpe, **k: ops.mla(q, q, q, qpe, qpe[:, :1], True, 0.01, **k), q, qpe)
    assert_ends_match(
        lambda q, qpe, at, **k: ops.sparse_mla(q, q[:, :1], q[:, 1:2], at, qpe, qpe[:, :1], **k), q, qpe, indices
    )


def test_mla_decoding():
    assert_ends_match(ops.mla_decoding, *(huge(1025, rows, size) for rows in (16, 4096) for size in (512, 64)))


def test_splitk_reduce():
    assert_ends_match(ops.splitk_reduce, huge(ROWS, 2, 4, 512), huge(ROWS, 2, 4))


def test_mhc():
    x, w, bias = huge(ROWS, 4096), randn(4096, 24, scale=0.02), randn(24)
    assert_ends_match(lambda x, **k: ops.mhc_gemm_rms_scale(x, w.to(x), 4, 1.0, 1.0, 1.0, bias.to(x), **k), x)
    assert_ends_match(lambda x, **k: ops.mhc_sinkhorn(x[:, :24], 4, inplace=False, **k), x)
    assert_ends_match(lambda x, **k: ops.mhc_apply_residual(x, x[:, :1024], x[:, :24], 4, **k), x)
