import pytest
import torch

from tests.helpers import assert_identical, check, cutile_only, each_dtype, off_by_one, randn, tensor, under_test
from tilegym import ops

pytestmark = [pytest.mark.usefixtures("kernels"), cutile_only]

each_row_count = pytest.mark.parametrize("rows", [1, 5, 70])


def wide(*shape, scale=0.3):
    return randn(*shape, dtype=torch.float32, scale=scale)


def test_the_references_make_a_gated_layer_with_dora():
    x, gains, residual = randn(3, 100).double(), randn(100).double(), randn(3, 8).double()
    weights, biases, magnitudes = randn(2, 8, 100).double(), randn(2, 8).double(), randn(8).double()
    downs, ups = [wide(4, 100), wide(2, 100)], [wide(8, 4), wide(8, 2)]
    normed = x * (x.square().mean(1, keepdim=True) + 0.1).rsqrt() * (1 + gains)
    gate = normed @ (weights[0] + 2 * ups[0].double() @ downs[0].double()).T * magnitudes + biases[0]
    up = normed @ (weights[1] + 3 * ups[1].double() @ downs[1].double()).T + biases[1]
    parts = ops.lora_shrink(x, downs, part_features=64, norm_weight=gains, eps=0.1, offset=1.0)
    options = {"scales": [2, 3], "gains": [magnitudes, None], "biases": list(biases), "residual": residual}
    (result,) = ops.lora_expand(parts, ups, [normed @ weight.T for weight in weights], activation="silu", **options)
    assert parts.shape == (2, 3, 6)
    torch.testing.assert_close(result, gate * gate.sigmoid() * up + residual)


@each_dtype
@each_row_count
@pytest.mark.parametrize("has_norm", [False, True])
@pytest.mark.parametrize(("features", "part_features"), [(600, None), (1100, 576)])
def test_shrink(rows, features, part_features, has_norm, dtype):
    downs = [wide(3, features), randn(1, features, dtype=dtype), wide(5, features)]
    norm = {"norm_weight": randn(features, dtype=dtype), "offset": 1.0} if has_norm else {}
    check(ops.lora_shrink, randn(rows, features, dtype=dtype), downs, part_features=part_features, **norm)


@each_dtype
@each_row_count
@pytest.mark.parametrize("activation", [None, "gelu_tanh"])
def test_expand(rows, activation, dtype):
    """The first result has two adapters, and the second none."""
    ups, results = [wide(70, 16), randn(70, 3, dtype=dtype)], list(randn(2, rows, 70, dtype=dtype))
    options = {"targets": [0, 0], "scales": [0.5, 2.0], "up_biases": [None, wide(70)], "gains": [wide(70), None]}
    options |= {"biases": list(randn(2, 70, dtype=dtype)), "activation": activation}
    residual = None if activation is None else randn(rows, 70, dtype=dtype)
    check(ops.lora_expand, wide(3, rows, 19), ups, results, residual=residual, **options)


@each_row_count
@pytest.mark.parametrize("ranks", [(1, 40), (256, 70)], ids=str)
def test_ranks(rows, ranks):
    parts = check(ops.lora_shrink, randn(rows, 64), [wide(rank, 64) for rank in ranks])
    ups = [wide(40, ranks[0]), wide(24, ranks[1])]
    check(ops.lora_expand, parts, ups, [randn(rows, 24), randn(rows, 40)], targets=[1, 0])


@each_row_count
def test_strided_and_unaligned_tensors(rows):
    downs = [wide(96, 4).T, off_by_one(wide(4, 96)), wide(8, 96)[::2]]
    check(ops.lora_shrink, randn(96, rows).T, downs, norm_weight=randn(192)[::2])
    ups, results = [wide(4, 40).T, off_by_one(wide(40, 8))], list(randn(rows, 80).chunk(2, 1))
    check(ops.lora_expand, wide(12, rows, 2).permute(2, 1, 0), ups, results, activation="silu")


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_a_row_takes_only_the_adapter_that_it_chose(dtype):
    parts, ups, result = wide(2, 4, 12), list(wide(3, 40, 4)), randn(4, 40)
    ups[2].fill_(torch.nan)
    options = {"targets": [0] * 3, "numbers": [1, 0, 2], "choices": tensor([0, -1, 1, 7], dtype)}
    (actual,) = check(ops.lora_expand, parts, ups, [result], up_biases=list(wide(3, 40) * 0 + 1), **options)
    assert_identical(actual[1::2], result[1::2])
    for row, own in ((0, 1), (2, 0)):
        alone = (parts.split(4, 2)[own], [ups[own]], [result])
        expected = ops.lora_expand(*alone, up_biases=[ups[own].new_ones(40)], backend=under_test())[0]
        assert_identical(actual[row], expected[row])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"downs": []}, "downs: expected a list that is not empty"),
        ({"downs": [torch.ones(2, 9)]}, r"downs\[0\]: expected shape \[rank, 8\]"),
        ({"downs": [torch.ones(0, 8)]}, r"rank of downs\[0\]: expected an int of at least 1"),
        ({"part_features": 100}, "part_features: expected a multiple of 64"),
        ({"norm_weight": torch.ones(9)}, "norm_weight: expected shape"),
    ],
)
def test_a_bad_shrink_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        ops.lora_shrink(**{"x": torch.ones(3, 8), "downs": [torch.ones(2, 8)], **changes})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"parts": torch.ones(1, 3, 5)}, r"parts: expected shape \[parts, M, 2\]"),
        ({"ups": [torch.ones(9, 2)]}, r"ups\[0\]: expected shape \[8, rank\]"),
        ({"targets": [1]}, r"targets\[0\]: expected an int from 0 to 0"),
        ({"scales": [1.0, 2.0]}, "scales: expected a list of 1"),
        ({"gains": [torch.ones(7)]}, r"gains\[0\]: expected shape \[8\]"),
        ({"numbers": [0]}, "both numbers and choices"),
        ({"numbers": [0], "choices": torch.zeros(2).int()}, r"choices: expected shape \[3\]"),
        ({"activation": "silu"}, "results: expected two with an activation"),
        ({"results": [torch.ones(3, 8)] * 2, "residual": torch.ones(3, 8)}, "residual: expected None"),
    ],
)
def test_a_bad_expand_is_refused(changes, message):
    usual = {"parts": torch.ones(1, 3, 2), "ups": [torch.ones(8, 2)], "results": [torch.ones(3, 8)]}
    with pytest.raises(ValueError, match=message):
        ops.lora_expand(**usual | changes)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_long_sum_on_the_tensor_cores_keeps_the_precision_of_fp32(dtype, kernels):
    check(ops.lora_shrink, randn(128, 8192), [randn(16, 8192, dtype=dtype, scale=0.01)])
