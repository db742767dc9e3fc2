import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.helpers import (
    DEVICE,
    assert_identical,
    check,
    check_gradients,
    each_backend,
    each_dtype,
    tensor,
    trainable,
    under_test,
)
from tests.ops.test_loss import head, targets
from tilegym import _losses, ops
from tilegym.backend.plans import forget_plans
from tilegym.kernels.shared import loss_chunks
from tilegym.testing import relative_error

pytestmark = pytest.mark.usefixtures("training")

each_head = pytest.mark.parametrize("trains_head", [False, True], ids=["frozen", "trained"])
each_direction = pytest.mark.parametrize("beta", [0.0, 0.3, 0.8, 1.0])
CAPS = {"temperature": 0.7, "student_softcap": 2.5, "teacher_softcap": 4.0}


@pytest.fixture
def hold():
    """Sets how many bytes of logits a chunk has."""
    with mock.patch.multiple(_losses, _SMALL_CHUNK=0, _LARGE_CHUNK=2**31):
        forget_plans()
        yield lambda size: setattr(_losses, "_LARGE_CHUNK", size)
    forget_plans()


def heads(tokens, classes, trains_head=True, dtype=torch.bfloat16):
    (x, weight, _), teacher = head(tokens, classes, 32, dtype), head(tokens, classes, 48, dtype)
    return x, weight.requires_grad_(trains_head), teacher[0].detach(), teacher[1].detach()


def logs_of(x, weight, bias=None, softcap=None, temperature=1.0):
    logits = F.linear(x, weight, bias)
    logits = logits if x.dtype == torch.float64 else logits.float()
    return ((logits if softcap is None else softcap * torch.tanh(logits / softcap)) / temperature).log_softmax(-1)


def unfused_divergence(*heads, beta, temperature=1.0, student_softcap=None, teacher_softcap=None):
    q = logs_of(*heads[:2], None, student_softcap, temperature).exp()
    p = logs_of(*heads[2:], None, teacher_softcap, temperature).exp()

    def kl(a, b):
        return (a * (a / b).log()).sum(-1)

    m = beta * p + (1 - beta) * q
    return kl(p, q) if beta == 0 else kl(q, p) if beta == 1 else beta * kl(p, m) + (1 - beta) * kl(q, m)


def with_gradients(results, leaves):
    return results, torch.autograd.grad(sum(result.sin().sum() for result in results), leaves)


def test_the_log_probs_reference_is_the_formula(hold):
    hold(7 * 97 * 8)
    leaves, target = head(30, 97, dtype=torch.float64), targets(30, 97)
    logs = logs_of(*leaves, softcap=2.5, temperature=0.7)
    expected = logs[range(30), target.clamp(0)] * (target != -100), -(logs.exp() * logs).sum(1)
    actual = ops.fused_linear_log_probs(
        *leaves[:2], target, leaves[2], temperature=0.7, softcap=2.5, return_entropy=True
    )
    torch.testing.assert_close(with_gradients(actual, leaves), with_gradients(expected, leaves))


@each_direction
def test_the_divergences_reference_is_the_formula(beta, hold):
    hold(7 * 97 * 8)
    given = heads(30, 97, dtype=torch.float64)
    both = (f(*given, beta=beta, **CAPS) for f in (ops.fused_linear_divergence, unfused_divergence))
    torch.testing.assert_close(*(with_gradients([result], given[:2]) for result in both))


@each_head
@pytest.mark.parametrize("return_entropy", [False, True])
@pytest.mark.parametrize("options", [{}, {"temperature": 0.7, "softcap": 2.5}], ids=str)
def test_log_probs(options, return_entropy, trains_head, hold):
    hold(3 * 4200 * 2)
    x, weight, bias = head(7, 4200)
    weight, bias = weight.requires_grad_(trains_head), bias.requires_grad_(trains_head)
    target = targets(7, 4200).int()
    check_gradients(ops.fused_linear_log_probs, x, weight, target, bias, return_entropy=return_entropy, **options)


@each_head
@each_direction
@pytest.mark.parametrize("options", [{}, CAPS], ids=["plain", "capped"])
def test_divergence(options, beta, trains_head, hold):
    hold(3 * 4200 * 2)
    check_gradients(ops.fused_linear_divergence, *heads(5, 4200, trains_head), beta=beta, **options)


@each_dtype
@each_head
def test_dtypes(trains_head, dtype):
    given = heads(6, 97, trains_head, dtype)
    check_gradients(ops.fused_linear_log_probs, *given[:2], targets(6, 97), softcap=30.0, return_entropy=True)
    check_gradients(ops.fused_linear_divergence, *given, student_softcap=30.0)


def test_a_single_token_needs_no_dim():
    x, weight, teacher_x, teacher_weight = heads(1, 97)
    check_gradients(ops.fused_linear_log_probs, *trainable(x[0]), weight, tensor(5))
    check_gradients(ops.fused_linear_divergence, *trainable(x[0]), weight, teacher_x[0], teacher_weight)


@each_backend
@each_head
@pytest.mark.parametrize("beta", [1e-12, 1e-6, 1e-3, 1 - 1e-3, 1 - 1e-9])
def test_a_beta_near_an_end_keeps_its_precision(beta, trains_head, backend):
    """So near the end, the divergence is the KL divergence times the smaller share, which float64's formula loses."""
    given, share = heads(4, 300, trains_head, torch.float32), min(beta, 1 - beta)
    wide = [x.detach().double().requires_grad_(x.requires_grad) for x in given]
    exact = (
        unfused_divergence(*wide, beta=beta) if share > 1e-8 else share * unfused_divergence(*wide, beta=round(beta))
    )
    actual = ops.fused_linear_divergence(*given, beta=beta, backend=backend)
    assert relative_error(actual, exact) < 2e-5
    assert (
        relative_error(*torch.autograd.grad(actual.sum(), given[0]), *torch.autograd.grad(exact.sum(), wide[0])) < 2e-5
    )


@each_backend
@each_direction
def test_equal_heads_do_not_diverge(beta, backend):
    x, weight, _ = head(4, 97)
    assert not ops.fused_linear_divergence(x, weight, x, weight, beta=beta, backend=backend).any()


@each_head
@each_direction
def test_heads_that_are_sure_of_different_classes(beta, trains_head):
    """Most probabilities underflow, and their ratios overflow."""
    given = heads(4, 97, trains_head, torch.float32)
    result = check(ops.fused_linear_divergence, *given, beta=beta, temperature=0.01)
    assert torch.autograd.grad(result.sum(), given[0])[0].isfinite().all()


@each_head
def test_classes_that_are_ruled_out_and_logits_that_are_large(trains_head):
    x, weight, bias = head(4, 3000, dtype=torch.float32)
    bias = bias.detach() + 1e3
    bias[:2500] = -math.inf
    weight.requires_grad_(trains_head)
    for return_entropy in (False, True):
        target = tensor([2500, 2999, 2700, -100])
        check_gradients(ops.fused_linear_log_probs, x, weight, target, bias, return_entropy=return_entropy)
    assert check(ops.fused_linear_log_probs, x, weight, tensor([3, 2999, 2700, -100]), bias)[0] == -math.inf


@each_direction
def test_a_class_that_both_heads_rule_out_counts_for_nothing(beta):
    x, weight, teacher_x, teacher_weight = (each.detach().half() for each in heads(4, 97))
    x[:, 0] = teacher_x[:, 0] = 4
    weight[:9, 0] = teacher_weight[:9, 0] = -6e4  # their logits overflow to -inf
    for backend in (under_test(), "pytorch"):
        results = (
            ops.fused_linear_divergence(
                x.requires_grad_(), weight[n:], teacher_x, teacher_weight[n:], beta=beta, backend=backend
            )
            for n in (0, 9)
        )
        torch.testing.assert_close(*(with_gradients([result], x) for result in results), atol=1e-3, rtol=1e-3)


@each_backend
@each_head
@each_direction
def test_a_nan_shows_in_its_own_token_alone(beta, trains_head, backend):
    x, weight, teacher_x, teacher_weight = heads(3, 97, trains_head)
    x.detach()[0, 0] = teacher_x[2, 0] = math.nan
    divergence = ops.fused_linear_divergence(x, weight, teacher_x, teacher_weight, beta=beta, backend=backend)
    assert divergence.isnan().tolist() == [True, False, True]
    assert torch.autograd.grad(divergence.sum(), x)[0].isnan().any(1).tolist() == [True, False, True]
    for result in ops.fused_linear_log_probs(x, weight, tensor([1, 2, 3]), return_entropy=True, backend=backend):
        assert result.isnan().tolist() == [True, False, False]


@each_backend
@each_head
@pytest.mark.parametrize("factor", [math.inf, math.nan])
def test_an_ignored_token_gives_0_and_adds_nothing_whatever_its_scale(factor, trains_head, backend):
    x, weight, *_ = heads(3, 97, trains_head)
    log_probs = ops.fused_linear_log_probs(x, weight, tensor([5, -100, 7]), softcap=3.0, backend=backend)
    assert str(log_probs[1].item()) == "0.0"
    gradients = torch.autograd.grad(log_probs, (x, weight)[: 1 + trains_head], tensor([1, factor, 1]))
    assert gradients[0].any(1).tolist() == [True, False, True]
    assert gradients[-1].isfinite().all()


@each_head
@pytest.mark.parametrize("used", [0, 1], ids=["log_probs", "entropy"])
def test_either_result_alone_has_its_gradient(used, trains_head):
    def one(*args, **kwargs):
        return ops.fused_linear_log_probs(*args, **kwargs, return_entropy=True)[used]

    check_gradients(one, *heads(6, 97, trains_head)[:2], targets(6, 97))


@each_backend
@pytest.mark.parametrize("wrong", [97, -1, 2**32 + 5])
def test_a_target_out_of_range(wrong, backend):
    (x, weight, _), target = head(3, 97), tensor([5, wrong, 7])
    if DEVICE == "cpu":
        with pytest.raises(ValueError, match=f"target: expected classes from 0 to 96, .* got {wrong}"):
            ops.fused_linear_log_probs(x, weight, target, backend=backend)
    if DEVICE != "cpu" or backend != "pytorch":
        with torch.no_grad():
            assert ops.fused_linear_log_probs(x, weight, target, backend=backend).isnan().tolist() == [
                False,
                True,
                False,
            ]


@each_backend
def test_the_teacher_gets_no_gradient(backend):
    given = trainable(*heads(3, 97))
    ops.fused_linear_divergence(*given, backend=backend).sum().backward()
    assert [x.grad is None for x in given] == [False, False, True, True]
    assert not ops.fused_linear_divergence(*(x.detach() for x in given[:2]), *given[2:], backend=backend).requires_grad


@each_backend
@pytest.mark.parametrize(("dtype", "loss_scale"), [(torch.float16, 65536.0), (torch.bfloat16, 1.0)], ids=str)
@pytest.mark.thorough("triton")
def test_over_many_chunks_gradients_err_at_most_twice_as_much_as_unfused(dtype, loss_scale, backend, hold):
    hold(2 * 64 * 2)
    given, target = heads(64, 64, dtype=dtype), torch.randint(64, (64, 1), device=DEVICE)

    def gradients(loss_of, *given):
        return torch.autograd.grad(loss_of(*given).mean() * loss_scale, given[:2])

    def fused(*given):
        log_probs = ops.fused_linear_log_probs(*given[:2], target[:, 0], backend=backend)
        return ops.fused_linear_divergence(*given, backend=backend) - log_probs / 8

    def unfused(*given):
        return unfused_divergence(*given, beta=0.5) - logs_of(*given[:2]).gather(1, target)[:, 0] / 8

    exact = gradients(unfused, *trainable(*(x.double() for x in given)))
    for actual, pytorch, expected in zip(gradients(fused, *given), gradients(unfused, *given), exact, strict=True):
        assert relative_error(actual, expected) <= 2 * relative_error(pytorch, expected) < 0.05


class Watch(TorchDispatchMode):
    """Finds the largest tensor that is made."""

    def __init__(self):
        super().__init__()
        self.largest = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.largest = max([self.largest, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))])
        return result


def test_the_references_never_hold_all_the_logits(hold):
    hold(16 * 300 * 2)
    given, kept = heads(128, 300), []
    with Watch() as watch, torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
        log_probs, entropy = ops.fused_linear_log_probs(
            *given[:2], targets(128, 300), return_entropy=True, backend="pytorch"
        )
        (log_probs + entropy + ops.fused_linear_divergence(*given, backend="pytorch")).sum().backward()
    assert watch.largest <= given[3].numel() < 128 * 300 / 2
    assert 16 * 300 not in kept


@each_head
def test_only_a_trained_head_has_its_logits_computed_twice(trains_head, hold):
    hold(4 * 96 * 2)
    given, options = heads(12, 96, trains_head), {"backend": under_test()}
    with mock.patch.object(loss_chunks, "_project", wraps=loss_chunks._project) as project:
        ops.fused_linear_log_probs(*given[:2], targets(12, 96), return_entropy=True, **options)[0].sum().backward()
        ops.fused_linear_divergence(*given, **options).sum().backward()
    sizes = [len(call.args[0]) * len(call.args[1]) for call in project.call_args_list]
    assert sizes == [4 * 96] * 3 * 3 * (1 + trains_head)  # three chunks of three heads


def test_a_result_can_be_changed_in_place():
    (x, weight, _), target = head(6, 97), targets(6, 97)

    def gradient(shift):
        log_probs, entropy = ops.fused_linear_log_probs(x, weight, target, return_entropy=True, backend=under_test())
        log_probs += shift
        entropy += shift
        return torch.autograd.grad((log_probs + entropy).sum(), x)

    assert_identical(gradient(1), gradient(0))


@each_head
@pytest.mark.thorough("triton")
def test_compiled_with_an_entropy_that_is_only_logged(trains_head):
    given, target = heads(6, 97, trains_head), targets(6, 97)

    def step(*given):
        log_probs, entropy = ops.fused_linear_log_probs(*given[:2], target, return_entropy=True, backend=under_test())
        return ops.fused_linear_divergence(*given, backend=under_test()) - log_probs, entropy.detach()

    torch.compiler.reset()
    results = (run(*given) for run in (torch.compile(step, backend="aot_eager", fullgraph=True), step))
    torch.testing.assert_close(*(with_gradients(each, given[: 1 + trains_head]) for each in results))


@pytest.mark.gpu
@each_head
def test_the_kernels_hold_under_half_of_the_logits(trains_head):
    given, target = heads(8192, 32000, trains_head), targets(8192, 32000)
    given[0] @ given[1][:8].T  # cuBLAS keeps a workspace
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ops.fused_linear_log_probs(*given[:2], target, backend=under_test()).sum().backward()
    ops.fused_linear_divergence(*given, backend=under_test()).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 8192 * 32000
