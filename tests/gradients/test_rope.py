import pytest
import torch
import torch.nn.functional as F

from tests.helpers import (
    check_gradients,
    each_dtype,
    randn,
    trainable,
)
from tilegym import ops
from tilegym.ops._gradients import rope_joined

pytestmark = pytest.mark.usefixtures("training")


@each_dtype
@pytest.mark.parametrize(("rotary_dim", "interleaved"), [(None, False), (48, False), (48, True)])
def test_rope(rotary_dim, interleaved, dtype):
    q, k = trainable(*(randn(2, 19, heads, 80, dtype=dtype).transpose(1, 2) for heads in (7, 1)))
    cos, sin = randn(2, 2, 19, 24 if rotary_dim else 80, dtype=dtype)
    gradients = check_gradients(ops.rope, q, k, cos, sin, rotary_dim=rotary_dim, interleaved=interleaved)
    assert gradients[0].transpose(1, 2).is_contiguous()


def test_a_rotated_q_can_be_scaled_in_place():
    (q,), table = trainable(randn(2, 5, 4, 16).transpose(1, 2)), randn(1, 5, 16)
    check_gradients(lambda q, backend: ops.rope(q, q, table, table, backend=backend)[0].mul_(2), q)


def rotated_parts(rows, table, backend, change=lambda k: k, **options):
    parts = rope_joined.project(rows, torch.eye(128).to(rows), None, [64, 32, 32])
    q, k, v = (x.unflatten(2, (-1, 16)).transpose(1, 2) for x in parts)
    return torch.cat([*ops.rope(q, change(k), table, table.flip(1), backend=backend, **options), v], 1)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("options", [{}, {"rotary_dim": 8, "interleaved": True}], ids=["whole", "part"])
def test_q_and_k_from_joined_rows_get_their_gradients_in_such_rows(batch, options, kernel_backend):
    (rows,), table = trainable(randn(batch, 5, 128)), randn(1, 5, 8 if options else 16)
    for _ in range(5):  # the last one by its plan
        check_gradients(lambda rows, backend: rotated_parts(rows, table, backend, **options), rows)
    total = rotated_parts(rows, table, kernel_backend, **options).sum()
    with torch.profiler.profile(acc_events=True) as profiler:
        total.backward()
    assert not any(event.name == "aten::cat" for event in profiler.events())


@pytest.mark.parametrize("change", [lambda k: 2 * k, lambda k: k[:, 1:]], ids=["scaled", "sliced"])
def test_joined_rows_whose_k_changes_before_it_is_rotated(change):
    (rows,), table = trainable(randn(2, 5, 128)), randn(1, 5, 16)
    check_gradients(lambda rows, backend: rotated_parts(rows, table, backend, change), rows)


@each_dtype
def test_the_joined_product_has_the_gradients_of_a_plain_one(dtype):
    def project(x, weight, bias, backend):
        if backend == "pytorch":
            return F.linear(x, weight, bias)
        return torch.cat(rope_joined.project(x, weight, bias, [16, 8, 8]), -1)

    check_gradients(project, *trainable(*(randn(*shape, dtype=dtype) for shape in ((2, 70, 24), (32, 24), (32,)))))
