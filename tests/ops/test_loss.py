import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import (
    DEVICE,
    ON_GPU,
    check_gradients,
    each_backend,
    each_dtype,
    off_by_one,
    on_each_language,
    randn,
    tensor,
    trainable,
    under_test,
)
from tilegym import ops
from tilegym.testing import assert_close, relative_error

pytestmark = pytest.mark.usefixtures("training")

OPTIONS = [{}, {"softcap": 2.5}, {"label_smoothing": 0.1}, {"softcap": 30.0, "label_smoothing": 1.0, "ignore_index": 0}]
each_option = pytest.mark.parametrize("options", OPTIONS, ids=str)
each_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


def targets(count, classes, ignore_index=-100):
    target = torch.randint(classes, (count,), device=DEVICE)
    target[::3], target[1] = ignore_index, classes - 1
    return target


def head(tokens, classes, hidden=32, dtype=torch.bfloat16):
    weight = randn(classes, hidden, dtype=dtype, scale=2 * hidden**-0.5)
    return trainable(randn(tokens, hidden, dtype=dtype), weight, randn(classes, dtype=dtype))


def unfused(x, weight, target, bias=None, softcap=None, **options):
    logits = F.linear(x, weight, bias)
    logits = logits if x.dtype == torch.float64 else logits.float()
    return F.cross_entropy(logits if softcap is None else softcap * torch.tanh(logits / softcap), target, **options)


@each_option
@each_reduction
def test_the_references_are_torchs_loss(options, reduction):
    leaves, target = head(30, 97, dtype=torch.float64), targets(30, 97, options.get("ignore_index", -100))
    x, weight, bias = leaves
    losses = (
        unfused(x, weight, target, bias, reduction=reduction, **options),
        ops.cross_entropy(F.linear(*leaves), target, reduction=reduction, **options),
        ops.fused_linear_cross_entropy(x, weight, target, bias, chunk_size=7, reduction=reduction, **options),
    )
    expected, *others = ((loss, torch.autograd.grad(loss.square().sum(), leaves)) for loss in losses)
    torch.testing.assert_close(others, [expected] * 2)


@each_option
@each_reduction
def test_cross_entropy(options, reduction):
    target = targets(8, 2100, options.get("ignore_index", -100))
    check_gradients(ops.cross_entropy, *trainable(randn(8, 2100, scale=3)), target, reduction=reduction, **options)


@each_dtype
@pytest.mark.parametrize("classes", [2, 97, 49152])
@pytest.mark.served_by_cuda(classes=[49152])
def test_vocabularies(classes, dtype):
    logits = trainable(off_by_one(randn(4, classes, dtype=dtype)))
    check_gradients(ops.cross_entropy, *logits, targets(4, classes).int(), softcap=30.0, reduction="none")


@pytest.mark.served_by_cuda
def test_classes_that_are_ruled_out_and_logits_that_are_large():
    logits = randn(4, 3000, dtype=torch.float32) + 1e4
    logits[:, :2500] = -math.inf
    check_gradients(ops.cross_entropy, *trainable(logits), tensor([2500, 2999, 2700, -100]))


@each_option
@each_reduction
@pytest.mark.parametrize("chunk_size", [None, 13, 4], ids=["one chunk", "three", "eight"])
def test_fused(chunk_size, reduction, options):
    (x, weight, bias), target = head(30, 97), targets(30, 97, options.get("ignore_index", -100))
    check_gradients(
        ops.fused_linear_cross_entropy, x, weight, target, bias, chunk_size=chunk_size, reduction=reduction, **options
    )


@each_dtype
def test_fused_dtypes(dtype):
    x, weight, _ = head(30, 97, dtype=dtype)
    check_gradients(ops.fused_linear_cross_entropy, x, weight, targets(30, 97), chunk_size=8)


@each_backend
@pytest.mark.parametrize(
    ("dtype", "chunks", "loss_scale"),
    [(torch.float16, 4, 65536.0), (torch.bfloat16, 256, 1.0), (torch.bfloat16, 4, 1 / 3)],
    ids=["fp16 with a loss scale", "256 chunks", "4 chunks, then scaled"],
)
@pytest.mark.thorough("triton")
def test_gradients_err_at_most_twice_as_much_as_unfused(dtype, chunks, loss_scale, backend):
    tokens, classes = (4096, 32000) if ON_GPU else (256, 4000 if chunks == 4 else 64)
    (*leaves, _), target = head(tokens, classes, 64, dtype), torch.randint(classes, (tokens,), device=DEVICE)
    wide = trainable(*(x.double() for x in leaves))
    exact = torch.autograd.grad(unfused(*wide, target) * loss_scale, wide)
    plain = torch.autograd.grad(unfused(*leaves, target) * loss_scale, leaves)
    loss = ops.fused_linear_cross_entropy(*leaves, target, chunk_size=tokens // chunks, backend=backend)
    for actual, pytorch, expected in zip(torch.autograd.grad(loss * loss_scale, leaves), plain, exact, strict=True):
        assert relative_error(actual, expected) <= 2 * relative_error(pytorch, expected) < 0.05


@each_backend
def test_the_mean_over_no_targets_is_nan_with_no_gradient(backend):
    x, weight, _ = head(6, 97)
    for loss_of in (lambda *a, **k: ops.cross_entropy(x @ weight.T, *a[2:], **k), ops.fused_linear_cross_entropy):
        loss = loss_of(x, weight, tensor([-100] * 6), backend=backend)
        assert loss.isnan()
        assert not any(gradient.any() for gradient in torch.autograd.grad(loss, (x, weight)))
        assert loss_of(x, weight, tensor([-100] * 6), reduction="sum", backend=backend) == 0


@on_each_language
@each_backend
@each_reduction
@pytest.mark.parametrize("factor", [math.inf, math.nan])
@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.thorough("triton"))])
def test_an_ignored_token_adds_nothing_whatever_its_scale(compiles, factor, reduction, backend):
    x, weight, bias = head(3, 97)
    options = {"reduction": reduction, "label_smoothing": 0.1, "backend": backend}

    def losses(target):
        plain = ops.cross_entropy(F.linear(x, weight, bias), target, **options)
        return factor * (plain + ops.fused_linear_cross_entropy(x, weight, target, bias, **options)).sum()

    torch.compiler.reset()
    run = torch.compile(losses, backend="aot_eager", fullgraph=True) if compiles else losses
    assert not any(grad.any() for grad in torch.autograd.grad(run(tensor([-100] * 3)), (x, weight, bias)))
    assert torch.autograd.grad(run(tensor([5, -100, 7])), x)[0].any(1).tolist() == [True, False, True]


@each_backend
@pytest.mark.parametrize("wrong", [97, -1, 2**32 + 5])
def test_a_target_out_of_range(wrong, backend):
    (x, weight, _), target = head(3, 97), tensor([5, wrong, 7])
    calls = (
        lambda: ops.cross_entropy(x @ weight.T, target, reduction="none", backend=backend),
        lambda: ops.fused_linear_cross_entropy(x, weight, target, reduction="none", backend=backend),
    )
    for call in calls:
        if not ON_GPU:
            with pytest.raises(ValueError, match=f"target: expected classes from 0 to 96, .* got {wrong}"):
                call()
        if ON_GPU or backend != "pytorch":
            with torch.no_grad():
                assert call().isnan().tolist() == [False, True, False]


@pytest.mark.gpu
@each_backend
def test_a_target_out_of_range_stops_training_on_a_gpu(backend):
    program = (
        "import torch, tilegym\n"
        "logits = torch.randn(2, 151936, dtype=torch.bfloat16, device='cuda', requires_grad=True)\n"
        f"loss = tilegym.ops.cross_entropy(logits, torch.tensor([5, 151936], device='cuda'), backend={backend!r})\n"
        "print(loss.item())"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "device-side assert" in done.stderr, done.stdout + done.stderr


def test_the_loss_can_be_added_to_in_place():
    (x, weight, _), target = head(6, 97), targets(6, 97)
    loss = ops.fused_linear_cross_entropy(x, weight, target, backend=under_test())
    loss += 1
    exact = torch.autograd.grad(unfused(x.double(), weight.double(), target), x)
    assert_close(*torch.autograd.grad(loss, x), *exact, pytorch=torch.autograd.grad(unfused(x, weight, target), x)[0])


@pytest.mark.gpu
@each_backend
@each_reduction
def test_the_fused_loss_never_holds_all_the_logits(reduction, backend):
    (x, weight, _), target = head(8192, 32000), targets(8192, 32000)
    x @ weight[:8].T  # cuBLAS keeps a workspace
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ops.fused_linear_cross_entropy(
        x, weight, target, chunk_size=512, reduction=reduction, backend=backend
    ).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 8192 * 32000 * (0.5 if backend == under_test() else 1.5)
