import math

import pytest
import torch

from tests.cuda_backend.helpers import check, check_gradients, on_hopper, randn
from tests.helpers import assert_identical, each_dtype, off_by_one, tensor
from tilegym import ops
from tilegym.kernels.cuda.rows import MAX_ROW_BYTES, SLICE_BYTES

pytestmark = on_hopper

VOCABULARY = 151936
OPTIONS = [{}, {"softcap": 2.5}, {"label_smoothing": 0.1}, {"softcap": 30.0, "label_smoothing": 1.0, "ignore_index": 0}]


def targets(count, classes, ignore_index=-100):
    target = torch.randint(classes, (count,), device="cuda")
    target[::3], target[1] = ignore_index, classes - 1
    return target


@each_dtype
@pytest.mark.parametrize("row_bytes", [16, 2000, SLICE_BYTES, SLICE_BYTES + 16, 3 * SLICE_BYTES + 48, MAX_ROW_BYTES])
def test_softmax_with_each_size_of_cluster(row_bytes, dtype):
    check(ops.softmax, randn(3, row_bytes // dtype.itemsize, dtype=dtype, scale=3))


def test_softmax_of_more_rows_than_run_at_once():
    check(ops.softmax, randn(2, 150, VOCABULARY, scale=3), dim=2)


def test_softmax_of_views():
    x = randn(3, 4, 50000)
    for view in (x[..., -30000:], x.transpose(0, 1), x[:, 1], off_by_one(x), x[0, :1].expand(5, 50000)):
        assert check(ops.softmax, view).is_contiguous()


def test_softmax_of_extreme_scores():
    x = randn(5, VOCABULARY, dtype=torch.float32)
    x[0] += 3e4
    x[1] -= 3e4
    x[2, :-3] = -math.inf
    x[3, 1::2] = torch.finfo(torch.float32).min
    x[4] = torch.finfo(torch.float32).min
    check(ops.softmax, x)


def test_nan_comes_out_where_torch_has_it():
    x = randn(5, VOCABULARY)
    x[0, 5], x[1, -5], x[2], x[3] = math.nan, math.inf, -math.inf, math.nan
    assert torch.equal(ops.softmax(x, backend="cuda").isnan(), x.softmax(-1).isnan())


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy(options, reduction):
    target = targets(8, VOCABULARY, options.get("ignore_index", -100))
    check_gradients(ops.cross_entropy, randn(8, VOCABULARY, scale=3), target, reduction=reduction, **options)


@each_dtype
@pytest.mark.parametrize("classes", [8, 50264])
def test_cross_entropy_of_views(classes, dtype):
    logits, target = randn(2, 4, classes + 8, dtype=dtype)[..., :-8], targets(16, classes).int()[::2].view(2, 4)
    for view in (logits, off_by_one(logits)):
        check_gradients(ops.cross_entropy, view, target, softcap=30.0, reduction="none")


def test_classes_that_are_ruled_out_and_logits_that_are_large():
    logits = randn(4, VOCABULARY, dtype=torch.float32) + 1e4
    logits[:, :100000] = -math.inf
    check_gradients(ops.cross_entropy, logits, tensor([100000, VOCABULARY - 1, 120001, -100]))


@pytest.mark.parametrize("wrong", [VOCABULARY, -1, 2**32 + 5])
def test_a_target_out_of_range_spoils_its_row_alone(wrong):
    losses = ops.cross_entropy(randn(3, VOCABULARY), tensor([5, wrong, 7]), reduction="none", backend="cuda")
    assert losses.isnan().tolist() == [False, True, False]


def test_the_mean_over_no_targets_is_nan_with_no_gradient():
    logits = torch.full_like(randn(2, VOCABULARY), math.nan).requires_grad_()
    loss = ops.cross_entropy(logits, tensor([-100, -100]), backend="cuda")
    assert loss.isnan()
    assert not torch.autograd.grad(loss, logits)[0].any()


def test_no_rows():
    logits = randn(2, 0, VOCABULARY)
    assert ops.softmax(logits, backend="cuda").shape == logits.shape
    loss = ops.cross_entropy(logits.requires_grad_(), tensor([[], []], torch.int64), reduction="sum", backend="cuda")
    assert loss == 0
    assert torch.autograd.grad(loss, logits)[0].shape == logits.shape


@pytest.mark.large
def test_rows_past_2_to_the_31_elements():
    def results(logits, target):
        loss = ops.cross_entropy(logits.requires_grad_(), target, reduction="none", backend="cuda")
        gradient = torch.autograd.grad(loss.sum(), logits)[0][-3:].clone()
        return loss[-3:], gradient, ops.softmax(logits.detach(), backend="cuda")[-3:].clone()

    logits = randn(2**31 // VOCABULARY + 4, VOCABULARY)
    target = targets(*logits.shape)
    alone = results(logits[-3:].clone(), target[-3:])
    assert_identical(results(logits, target), alone)
