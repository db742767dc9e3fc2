"""Five functions are held to torch's: signatures, results, gradients and errors, on seeded random calls."""

import contextlib
import inspect
import math
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

import tilegym
from tests.functional.helpers import DTYPES, assert_as_close, operand, outcome
from tests.helpers import DEVICE, ON_GPU, assert_identical, on_each_language, randn, tensor, under_test
from tilegym.backend.op import Op, get_op
from tilegym.nn import _like_torch, functional

pytestmark = pytest.mark.usefixtures("training")


@pytest.fixture(autouse=True)
def _torch_attends_in_the_same_dtype():
    """Our error is held to twice torch's in the same dtype, and its math kernel would compute all in fp32."""
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    yield
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)


def some(draw, share=0.4, **options):
    return {name: value for name, value in options.items() if draw.random() < share}


def attention_call(draw, dtype):
    batch, kv_heads, group = draw.choice((1, 2)), draw.choice((1, 2)), draw.choice((1, 1, 2))
    queries, keys, width = draw.choice((1, 5, 19)), draw.choice((5, 19, 33)), draw.choice((8, 24))
    heads, rank = kv_heads * group, draw.choice((2, 3, 4, 4, 4, 4, 4, 5))
    shapes = [(heads, queries, width), (kv_heads, keys, width), (kv_heads, keys, draw.choice((width, 16)))]
    args = [operand(draw, *(2, batch, *shape)[-rank:], dtype=dtype) for shape in shapes]
    options = {**some(draw, 0.3, scale=draw.choice((0.3, 1))), **some(draw, 0.05, dropout_p=0.25)}
    options |= some(draw, 0.8 if group > 1 else 0.1, enable_gqa=True)
    shape = [draw.choice((1, size)) for size in (batch, heads, queries)] + [keys]
    shape = shape[-draw.randint(2, min(rank, 4)) :]
    kind = draw.choice(("none", "causal", "causal", "bool", "bool", "float"))
    if kind == "bool":
        options["attn_mask"] = randn(*shape) > -0.5
    elif kind == "float":
        bias = randn(*shape, dtype=dtype).masked_fill(randn(*shape) > 1, -math.inf)
        options["attn_mask"] = bias.requires_grad_(draw.random() < 0.2)
    return args, options | ({"is_causal": True} if kind == "causal" else {})


def norm_call(draw, dtype, *parameters):
    shape = draw.choice(((33,), (64,), (3, 8)))
    x = operand(draw, *draw.choice(((), (5,), (2, 3))), *shape, dtype=dtype)
    own = {name: operand(draw, *shape, dtype=draw.choice((dtype, dtype, dtype, torch.float32))) for name in parameters}
    return [x, draw.choice((list, tuple, torch.Size))(shape)], some(draw, 0.6, eps=draw.choice((0, 0.1)), **own)


def softmax_call(draw, dtype):
    shape = draw.choice(((), (40,), (5, 33), (2, 9, 17)))
    dim = draw.randrange(-len(shape), len(shape)) if shape else 0
    return [operand(draw, *shape, dtype=dtype), dim], some(draw, 0.2, dtype=draw.choice((dtype, torch.float32)))


def loss_call(draw, dtype):
    classes, rows = draw.choice((7, 50)), draw.choice(((), (9,), (9,), (3, 7), (2, 3, 4)))
    logits = operand(draw, *rows[:1], classes, *rows[1:], dtype=dtype)
    options = some(draw, ignore_index=2, label_smoothing=0.2) | some(draw, 0.7, reduction=draw.choice(("sum", "none")))
    options |= some(draw, 0.06, weight=randn(classes, dtype=dtype).abs(), size_average=False, reduce=False)
    target = torch.randint(3, classes, rows).to(DEVICE)
    target.view(-1)[1::3] = options.get("ignore_index", -100)
    return [logits, logits.detach().softmax(min(1, len(rows))) if draw.random() < 0.1 else target], options


CALLS = {
    "scaled_dot_product_attention": attention_call,
    "rms_norm": lambda draw, dtype: norm_call(draw, dtype, "weight"),
    "layer_norm": lambda draw, dtype: norm_call(draw, dtype, "weight", "bias"),
    "softmax": softmax_call,
    "cross_entropy": loss_call,
}
each_function = pytest.mark.parametrize("function", CALLS)


def usual_call(function, dtype=torch.bfloat16):
    x, gain = randn(2, 2, 5, 16, dtype=dtype).requires_grad_(), randn(16, dtype=dtype)
    return {
        "scaled_dot_product_attention": ([x, x[:, :, :4], x[:, :, 1:]], {"is_causal": True}),
        "rms_norm": ([x, [16], gain], {}),
        "layer_norm": ([x, [16], gain, gain], {}),
        "softmax": ([x.repeat(1, 1, 1, 8).detach().requires_grad_(), -1], {}),  # a GPU leaves short rows to torch
        "cross_entropy": ([x[0].mT, tensor([[1, 2, 3, -100, 15]] * 2)], {"label_smoothing": 0.1}),
    }[function]


def hold_to_torch(function, args, kwargs):
    """Returns whether a kernel served. Any other call has to be torch's own, bit for bit or by its error."""
    ours, theirs = getattr(functional, function), getattr(F, function)
    try:
        expected = outcome(theirs, args, kwargs)
    except Exception as error:
        with pytest.raises(type(error)) as raised:
            outcome(ours, args, kwargs)
        assert str(raised.value) == str(error)  # noqa: PT017
        return False
    with tilegym.record_calls() as calls:
        actual = outcome(ours, args, kwargs)
    assert {backend for _, backend in calls} <= {under_test()}
    if calls:
        exact = {name: value for name, value in kwargs.items() if name != "dtype"}
        exact |= {"eps": 2**-23} if function == "rms_norm" and "eps" not in kwargs else {}
        assert_as_close(actual, expected, outcome(theirs, args, exact, widen=True))
    elif ON_GPU and function == "cross_entropy" and args[0].ndim > 2:  # torch sums these atomically, in any order
        torch.testing.assert_close(actual, expected, rtol=4 * torch.finfo(args[0].dtype).eps, atol=0, equal_nan=True)
    elif not (ON_GPU and function == "scaled_dot_product_attention"):  # there we keep cuDNN's backward pass out
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    return bool(calls)


@pytest.mark.parametrize("function", list(CALLS)[1:])
def test_signatures(function):
    ours, theirs = (inspect.signature(getattr(module, function)).parameters.values() for module in (functional, F))
    assert [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in theirs]


def test_signature_of_attention():
    ours = inspect.signature(functional.scaled_dot_product_attention).parameters.values()
    theirs = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    assert [(p.name, p.kind is p.KEYWORD_ONLY, p.default) for p in ours] == [
        (p.name, p.kwarg_only, p.default_value if p.has_default_value() else inspect.Parameter.empty) for p in theirs
    ]


@on_each_language
@each_function
@pytest.mark.thorough("triton")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_random_calls(function, request, monkeypatch):
    has_kernel = tilegym.has_backend_impl(function.removeprefix("scaled_dot_product_"), under_test())
    monkeypatch.setattr(get_op("softmax").implementations[under_test()], "defers", None)  # else short rows are torch's
    count, served = 15 * request.config.getoption("--examples"), 0
    for seed in range(count):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        args, kwargs = CALLS[function](draw, draw.choice((*DTYPES * 3, torch.float64)))
        try:
            served += hold_to_torch(function, args, kwargs)
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
    assert count // 3 < served < count if has_kernel else served == 0


@each_function
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_wrong_argument_gets_torchs_answer(function):
    """Each argument in turn is replaced by each of many things. torch takes a few of those, and refuses most."""
    args, kwargs = usual_call(function, torch.float32)
    if ON_GPU and function == "cross_entropy":
        args[1].clamp_(min=0)  # with another `ignore_index`, -100 would end the process's use of the GPU
    call = inspect.signature(getattr(functional, function)).bind(*args, **kwargs)
    call.apply_defaults()
    strays = [None, True, -7, 0, 16, 1.5, math.inf, "sum?", [], [16.0], (5, 15), torch.int32]
    for name, value in call.arguments.items():
        others = [randn(3), randn(5, 4) > 0, randn(3, 5, 4) > 0, randn(4) > 0]
        if isinstance(value, torch.Tensor):
            x = value.detach()
            others += [x.int(), x.double(), x[..., :0], x[..., 1:], x[None], x[0], x[:1], x.to("meta"), x.to_sparse()]
        for stray in [*strays, *others] * (name != "_stacklevel"):
            arguments = call.arguments | {name: stray}
            first = list(arguments)[: 3 if function == "scaled_dot_product_attention" else 1]
            try:
                _hold_wrong_call(function, [arguments.pop(each) for each in first], arguments)
            except BaseException as error:
                error.add_note(f"{name}={stray!r}")
                raise


def _hold_wrong_call(function, args, kwargs):
    with torch.no_grad():
        try:
            torch.manual_seed(0)
            expected = getattr(F, function)(*args, **kwargs)
        except Exception as error:
            with pytest.raises(type(error)):
                getattr(functional, function)(*args, **kwargs)
        else:
            torch.manual_seed(0)
            actual = getattr(functional, function)(*args, **kwargs)
            torch.testing.assert_close(actual, expected, equal_nan=True)


@each_function
def test_later_calls_run_a_plan(function, only_plans, monkeypatch):
    args, kwargs = usual_call(function)
    first, *_ = (outcome(getattr(functional, function), args, kwargs) for _ in range(5))
    monkeypatch.setattr(Op, "choose", None)
    with only_plans():
        assert_identical(outcome(getattr(functional, function), args, kwargs), first)


@each_function
def test_compiles_into_one_graph(function):
    args, kwargs = usual_call(function)
    ours = getattr(functional, function)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_identical(outcome(compiled, args, kwargs), outcome(ours, args, kwargs))


@each_function
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_autocast(function, dtype):
    args, kwargs = usual_call(function, dtype)
    with torch.autocast(DEVICE, torch.bfloat16), tilegym.record_calls() as calls:
        actual, expected = (outcome(getattr(module, function), args, kwargs) for module in (functional, F))
    assert calls or (function, dtype, DEVICE) == ("softmax", torch.bfloat16, "cuda")
    assert_as_close(actual, expected, outcome(getattr(F, function), args, kwargs, widen=True))


@pytest.mark.parametrize("function", ["rms_norm", "layer_norm"])
def test_norms_widen_where_autocast_does_so_on_a_gpu(function, monkeypatch):
    assert _like_torch.has_autocast_rule("layer_norm", "cuda")
    monkeypatch.setattr(_like_torch, "has_autocast_rule", lambda *_: True)
    x, gain = randn(3, 16), randn(16, dtype=torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16):
        actual = getattr(functional, function)(x, [16], gain)
    torch.testing.assert_close(actual, getattr(F, function)(x.float(), [16], gain))


@each_function
def test_it_may_take_the_place_of_torchs(function, monkeypatch):
    args, kwargs = usual_call(function, torch.float64)
    expected = outcome(getattr(F, function), args, kwargs)
    monkeypatch.setattr(F, function, getattr(functional, function))
    assert_identical(outcome(getattr(F, function), args, kwargs), expected)


@each_function
def test_the_pytorch_backend_is_torchs_function(function):
    with tilegym.use_backend("pytorch"):
        assert not hold_to_torch(function, *usual_call(function))


@on_each_language
@pytest.mark.parametrize("hidden", [False, -math.inf, "lowest"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_query_whose_keys_are_all_masked(hidden, dtype):
    """It gets zeros, or the values' mean if the mask is finite."""
    q, k, v = randn(3, 1, 2, 5, 16, dtype=dtype)
    mask = torch.ones(5, 5, dtype=torch.bool, device=DEVICE).tril(-1)
    if hidden is not False:
        mask = q.new_zeros(5, 5).masked_fill(~mask, torch.finfo(dtype).min if hidden == "lowest" else hidden)
    with sdpa_kernel([SDPBackend.MATH]):
        expected = F.scaled_dot_product_attention(q, k, v, mask)
    actual = functional.scaled_dot_product_attention(q, k, v, mask)
    torch.testing.assert_close(actual, expected, atol=2e-2, rtol=2e-2)


def test_torchs_own_ways_to_steer_attention():
    q, k = randn(1, 2, 3, 16, dtype=torch.float32).requires_grad_(), randn(1, 2, 5, 16, dtype=torch.float32)
    with sdpa_kernel([SDPBackend.MATH]):
        (gradient,) = torch.autograd.grad(functional.scaled_dot_product_attention(q, k, k).sum(), q, create_graph=True)
    assert gradient.requires_grad
    actual = functional.scaled_dot_product_attention(q, k, k, causal_lower_right(3, 5))
    torch.testing.assert_close(actual, tilegym.ops.attention(q, k, k, causal=True))


def test_the_default_eps_of_rms_norm():
    assert hold_to_torch("rms_norm", [randn(4, 32, scale=3e-4), [32]], {})


def test_a_warning_names_the_callers_line():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        functional.softmax(randn(2, 3))
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.skipif(ON_GPU, reason="a device-side assert ends the process's use of the GPU")
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad])
def test_a_target_out_of_range_stops_the_call(mode):
    with mode(), pytest.raises(IndexError, match="Target 8 is out of bounds"):
        functional.cross_entropy(randn(2, 8).requires_grad_(), tensor([1, 8]))
