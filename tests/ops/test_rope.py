import pytest
import torch

from tests.helpers import check, each_backend, each_dtype, off_by_one, randn
from tilegym import ops, warn_once
from tilegym.testing import assert_close

pytestmark = pytest.mark.usefixtures("kernels")


def tables(batch, tokens, pairs, dtype=torch.bfloat16, repeats=2):
    angles = randn(batch, tokens, pairs, dtype=torch.float32, scale=3).repeat(1, 1, repeats)
    return angles.cos().to(dtype), angles.sin().to(dtype)


@each_backend
@pytest.mark.parametrize("interleaved", [False, True])
def test_is_a_complex_multiplication(backend, interleaved):
    q, (cos, sin) = randn(2, 3, 5, 12, dtype=torch.float32), tables(2, 5, 4, torch.float32, repeats=1)
    real, imaginary = ([0, 2, 4, 6], [1, 3, 5, 7]) if interleaved else ([0, 1, 2, 3], [4, 5, 6, 7])
    rotated = torch.complex(q[..., real], q[..., imaginary]) * torch.complex(cos, sin)[:, None]
    expected = q.clone()
    expected[..., real], expected[..., imaginary] = rotated.real, rotated.imag
    q_out, k_out = ops.rope(q, -q[:, :1], cos, sin, rotary_dim=8, interleaved=interleaved, backend=backend)
    assert_close(q_out, expected)
    assert_close(k_out, -expected[:, :1])


@each_dtype
@pytest.mark.parametrize("features", [2, 72, 128])
def test_head_dims(features, dtype):
    q, k = randn(2, 7, 11, features, dtype=dtype), randn(2, 1, 11, features, dtype=dtype)
    check(ops.rope, q, k, *tables(2, 11, features // 2, dtype))


@pytest.mark.parametrize("interleaved", [False, True])
def test_partial_rotation_and_one_fp32_table_for_the_batch(interleaved):
    q, k = randn(3, 4, 5, 97), randn(3, 2, 5, 97)
    q_out, _ = check(ops.rope, q, k, *tables(1, 5, 12, torch.float32), interleaved=interleaved)
    assert torch.equal(q_out[..., 24:], q[..., 24:])


def test_strided_input():
    fused = randn(2, 9, 8, 64).transpose(1, 2)
    q_out, _ = check(ops.rope, fused[:, :4], fused[:, 4:6], *tables(2, 9, 32))
    assert q_out.transpose(1, 2).is_contiguous()
    check(ops.rope, off_by_one(fused[..., :32]), fused[..., ::2], *(table[:, ::2] for table in tables(2, 18, 16)))


def test_half_width_tables_rotate_what_rotary_dim_says(caplog):
    warn_once.cache_clear()
    torch.compiler.reset()  # it warns while it traces
    q, (cos, sin) = randn(1, 2, 5, 16), tables(1, 5, 4)
    everything, _ = ops.rope(q, q, cos, sin, rotary_dim=16)
    assert torch.equal(everything, ops.rope(q, q, cos.repeat(1, 1, 2), sin.repeat(1, 1, 2))[0])
    half, _ = ops.rope(q, q, cos, sin, rotary_dim=8)
    assert torch.equal(half, torch.cat((ops.rope(q[..., :8], q[..., :8], cos, sin)[0], q[..., 8:]), -1))
    assert "rotary_dim" not in caplog.text

    for rope in (torch.compile(ops.rope, fullgraph=True, backend="eager"), ops.rope):
        assert torch.equal(rope(q, q, cos, sin)[0], half)
        assert caplog.text.count("rotary_dim=q.shape[-1]") == 1
