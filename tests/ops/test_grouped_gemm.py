import dataclasses
import itertools
import math

import pytest
import torch

import tilegym
from tests.helpers import assert_identical, check, cutile_only, each_backend, each_dtype, off_by_one, randn, tensor
from tilegym import ops
from tilegym.configs.cutile import grouped_gemm as configs
from tilegym.kernels.cutile.launch import Kernel
from tilegym.testing import assert_close

pytestmark = [pytest.mark.usefixtures("kernels"), cutile_only]

each_flag = pytest.mark.parametrize("transpose_b", [False, True])


@each_backend
def test_known_values(backend):
    a, b = tensor([[1.0, 2.0], [3.0, 4.0]]), tensor([[10.0, 20.0], [30.0, 40.0]])
    plain, transposed = [[70, 100], [150, 220]], [[50, 110], [110, 250]]
    both = torch.stack((b, b.T))
    assert ops.bmm(torch.stack((a, a)), both, backend=backend).tolist() == [plain, transposed]
    assert ops.bmm(torch.stack((a.T, a.T)), both, True, True, backend=backend).tolist() == [transposed, plain]
    results = ops.group_gemm((a, a[1:]), (b, b[:1]), transpose_b=True, backend=backend)
    assert [result.tolist() for result in results] == [transposed, [[110]]]
    out = ops.ragged_bmm(a.repeat(2, 1), both, tensor([1, 2, 3]), backend=backend)
    assert out.tolist() == [[0, 0], plain[1], transposed[0], [0, 0]]


@pytest.mark.parametrize(("transpose_a", "transpose_b"), list(itertools.product([None, True], repeat=2)))
@each_dtype
def test_bmm(transpose_a, transpose_b, dtype):
    a, b = randn(3, 70, 88, dtype=dtype), randn(3, 88, 104, dtype=dtype)
    a, b = (x.mT.contiguous() if flag else x for x, flag in ((a, transpose_a), (b, transpose_b)))
    check(ops.bmm, a, b, transpose_a, transpose_b, static_persistent=False)


@pytest.mark.parametrize(
    "shape", [(2, 1, 37, 5), (300, 2, 8, 8), (3, 1100, 520, 72), (4, 1100, 1000, 8), (4, 3100, 128, 8), (2, 3, 4, 0)]
)
def test_bmm_on_each_tile(shape):
    count, m, n, k = shape
    check(ops.bmm, randn(count, m, k), randn(count, k, n))


def test_bmm_of_strided_input():
    check(ops.bmm, randn(20, 3, 192).transpose(0, 1)[..., -64:], off_by_one(randn(64, 48)).expand(3, 64, 48))


@each_flag
def test_group_gemm_of_every_kind_of_shape(transpose_b):
    shapes = [(1, 64, 32), (70, 37, 5), (0, 8, 8), (4, 8, 0), (4, 0, 8), (130, 80, 96), (5, 1, 1)]
    group_A = [randn(m, k) for m, _, k in shapes]
    group_B = [randn(n, k) if transpose_b else randn(k, n) for _, n, k in shapes]
    check(
        ops.group_gemm,
        [*group_A, off_by_one(group_A[0]), group_A[5].T.contiguous().T],
        [*group_B, *group_B[::5]],
        transpose_b=transpose_b,
    )


@pytest.mark.parametrize(("count", "launches"), [(1, 1), (8, 1), (19, 3)])
def test_group_gemm_takes_eight_products_to_a_launch(count, launches, monkeypatch):
    launched, launch = [], Kernel.launch
    monkeypatch.setattr(Kernel, "launch", lambda *args: launched.append(args) or launch(*args))
    group_A, group_B = [randn(1 + 9 * i, 32) for i in range(count)], [randn(32, 16 + 16 * i) for i in range(count)]
    assert isinstance(check(ops.group_gemm, group_A, group_B), list)
    assert len(launched) == launches


def test_group_gemm_on_large_tiles():
    check(ops.group_gemm, [randn(1300, 16), randn(2100, 80)], [randn(16, 1504), randn(80, 1200)])


def test_a_traced_list_of_one_product_is_still_a_list():
    a, b = [randn(4, 8)], [randn(8, 8)]
    compiled = torch.compile(lambda: ops.group_gemm(a, b, backend="cutile"), fullgraph=True, backend="aot_eager")
    result = compiled()
    assert isinstance(result, list)
    assert_identical(result, ops.group_gemm(a, b, backend="cutile"))


def test_a_subclass_within_a_list_goes_to_the_reference():
    odd = randn(8, 8).as_subclass(type("Odd", (torch.Tensor,), {}))
    assert tilegym.explain(ops.group_gemm, [randn(4, 8)] * 2, [randn(8, 8), odd]).backend == "pytorch"


@pytest.mark.parametrize(
    ("make", "error", "blamed"),
    [
        (lambda a, b: ([], []), ValueError, "group_A"),
        (lambda a, b: ([a, a], [b]), ValueError, "group_B"),
        (lambda a, b: (a[None], b[None]), TypeError, "group_A"),
        (lambda a, b: ([None], [b]), TypeError, r"group_A\[0\]"),
        (lambda a, b: ([a, a.float()], [b, b.float()]), TypeError, r"group_A\[1\]"),
        (lambda a, b: ([a, a[0]], [b, b]), ValueError, r"group_A\[1\]"),
        (lambda a, b: ([a, a], [b, b.T]), ValueError, r"group_B\[1\]"),
        (lambda a, b: ([a, a], [b, b.to("meta")]), ValueError, r"group_B\[1\]"),
    ],
)
def test_bad_lists(make, error, blamed):
    with pytest.raises(error, match=rf"^{blamed}: expected"):
        ops.group_gemm(*make(randn(4, 8), randn(8, 16)))


@each_flag
@each_dtype
@pytest.mark.parametrize("offsets", [[0, 0, 1, 65, 65, 193, 200, 200], [17, 150], [200, 200], [0]])
def test_ragged_bmm_is_a_loop_over_its_groups(offsets, transpose_b, dtype):
    a, weights = randn(200, 72, dtype=dtype), randn(len(offsets) - 1, 72, 136, dtype=dtype)
    a[: offsets[0]] = a[offsets[-1] :] = math.nan
    expected = a.new_zeros((200, 136), dtype=torch.float64)
    for weight, (start, stop) in zip(weights, itertools.pairwise(offsets), strict=True):
        expected[start:stop] = a[start:stop].double() @ weight.double()
    b = weights.mT.contiguous() if transpose_b else weights
    assert_close(check(ops.ragged_bmm, a, b, tensor(offsets), transpose_b=transpose_b), expected)


def test_ragged_bmm_of_more_groups_and_tiles_than_a_plan_takes_at_once():
    offsets = tensor([*range(140), 8400, 8403], torch.int32)
    check(ops.ragged_bmm, randn(8403, 8), randn(141, 8, 8), offsets)


def test_ragged_bmm_on_large_tiles():
    check(ops.ragged_bmm, randn(4200, 16), randn(3, 16, 1040), tensor([0, 129, 2000, 4199]))


@pytest.mark.parametrize("changes", [{}, {"slices_input": True}], ids=str)
def test_ragged_bmm_keeps_a_groups_nan_from_its_neighbours(changes, monkeypatch):
    rule = configs.ragged_gemm
    monkeypatch.setattr(configs, "ragged_gemm", lambda *sizes: dataclasses.replace(rule(*sizes), **changes))
    a, b = randn(700, 72), randn(3, 72, 136)
    a[70:75] = math.nan
    out = ops.ragged_bmm(a, b, tensor([0, 70, 75, 700]), backend="cutile")
    assert out[70:75].isnan().all()
    assert_close(out[:70], a[:70].double() @ b[0].double())
    assert_close(out[75:], a[75:].double() @ b[2].double())


@pytest.mark.parametrize("offsets", [[-5, 2**40, 90, 7], [0, 3000, 0, 3000], [2**33] * 4])
def test_bad_offsets_lead_nowhere_out_of_bounds(offsets, canaries):
    a, b = randn(3000, 8), randn(3, 8, 8)
    ops.ragged_bmm(a, b, tensor(offsets), backend="cutile")
    assert all((canary == 77).all() for canary in canaries)
    with pytest.raises(ValueError, match="offsets: expected offsets from 0 to 3000"):
        ops.ragged_bmm(a.cpu(), b.cpu(), torch.tensor(offsets), backend="pytorch")
