"""These kernels have no backward, so gradients come from the references."""

import pytest
import torch

from tests.helpers import cutile_only, randn, trainable, under_test
from tilegym import ops

pytestmark = [pytest.mark.usefixtures("training"), cutile_only]


def layer(x, w, alphas, bias, f_out, backend=None):
    y, rms = ops.mhc_gemm_rms_scale(x, w, 2, *alphas, bias, backend=backend)
    ops.mhc_sinkhorn(y, 2, backend=backend)
    return ops.mhc_apply_residual(x, f_out, y, 2, backend=backend), rms


def test_a_layer_trains_through_the_references():
    inputs = (randn(3, 8), randn(8, 8, scale=0.3), randn(3), randn(8), randn(3, 4))
    with pytest.raises(NotImplementedError, match="no backward"):
        layer(*trainable(*inputs), backend=under_test())
    assert torch.autograd.gradcheck(layer, trainable(*(x.double() for x in inputs)), fast_mode=True)


def test_a_padding_token_of_zeros_adds_nothing_to_the_gradients():
    x, w, bias = (randn(*shape, dtype=torch.float32) for shape in ((3, 8), (8, 8), (8,)))
    x[2] = 0
    x, w = trainable(x, w)
    padded, alone = (
        torch.autograd.grad(sum(map(torch.sum, ops.mhc_gemm_rms_scale(rows, w, 2, 0.5, 0.5, 0.5, bias))), (x, w))
        for rows in (x, x[:2])
    )
    torch.testing.assert_close(padded, alone)
