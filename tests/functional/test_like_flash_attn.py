"""The two functions are held to the formula in flash-attn's documentation, on seeded random calls."""

import functools
import inspect
import itertools
import math
import random

import pytest
import torch

import tilegym
from tests.functional.helpers import DTYPES, assert_as_close, operand, outcome
from tests.helpers import DEVICE, assert_identical, on_each_language, randn, tensor, under_test
from tilegym.nn.functional import flash_attn_func, flash_attn_varlen_func

pytestmark = pytest.mark.usefixtures("training", "as_if_timed")

OPTIONS = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False"
)


def scores_of(q, k, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, **_):
    scores = torch.einsum("bihd,bjhd->bhij", q, k.repeat_interleave(q.shape[2] // k.shape[2], 2))
    scores = scores * (softmax_scale or q.shape[3] ** -0.5)
    scores = softcap * torch.tanh(scores / softcap) if softcap > 0 else scores
    j = torch.arange(k.shape[1], device=DEVICE)
    p = torch.arange(q.shape[1], device=DEVICE)[:, None] + k.shape[1] - q.shape[1]
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes[..., None, None] * (p - j).abs()).to(q.dtype)
    left, right = (math.inf if side == -1 else side for side in window_size)
    return scores.masked_fill((j < p - left) | (j > p + (0 if causal else right)), -math.inf)


def formula(q, k, v, **options):
    scores = scores_of(q, k, **options)
    is_blind = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)
    return torch.einsum("bhij,bjhd->bihd", weights, v.repeat_interleave(q.shape[2] // k.shape[2], 2))


def packed_formula(q, k, v, starts, key_starts, *_, **options):
    sizes, key_sizes = starts.diff().tolist(), key_starts.diff().tolist()
    parts = zip(q[None].split(sizes, 1), k[None].split(key_sizes, 1), v[None].split(key_sizes, 1), strict=True)
    return torch.cat([formula(*part, **options)[0] for part in parts])


def options_for(draw, windows, slopes):
    options = {"softmax_scale": 0.3, "causal": True, "softcap": 2.0, "deterministic": True}
    options["alibi_slopes"] = randn(*slopes, dtype=torch.float32, scale=0.3).abs()
    return {"window_size": draw.choice(windows)} | {name: x for name, x in options.items() if draw.random() < 0.35}


def hold(function, reference, args, options):
    with tilegym.record_calls() as calls:
        actual = outcome(function, args, options)
    assert {backend for _, backend in calls} == {under_test()}
    assert actual[0].is_contiguous()
    assert_as_close(actual, outcome(reference, args, options), outcome(reference, args, options, widen=True))


def seeds(request):
    for seed in range(8 * request.config.getoption("--examples")):
        torch.manual_seed(seed)
        yield random.Random(seed)


def offsets(lengths):
    return tensor([0, *itertools.accumulate(lengths)], torch.int32)


def test_signatures():
    def spelled(function):
        return ", ".join(str(p.replace(annotation=p.empty)) for p in inspect.signature(function).parameters.values())

    assert spelled(flash_attn_func) == f"q, k, v, {OPTIONS}"
    packing = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
    assert spelled(flash_attn_varlen_func) == f"q, k, v, {packing}, {OPTIONS}, block_table=None"


@on_each_language
@pytest.mark.thorough("triton")
def test_random_calls(request):
    windows = list(itertools.product((-1, 0, 3, 50), repeat=2))
    for draw in seeds(request):
        dtype, kv_heads = draw.choice(DTYPES), draw.choice((1, 2))
        queries, keys = draw.choice((1, 7, 19)), draw.choice((7, 19))
        args = [operand(draw, 2, *shape, 16, dtype=dtype) for shape in ((queries, 2), *[(keys, kv_heads)] * 2)]
        hold(flash_attn_func, formula, args, options_for(draw, windows, draw.choice(((2,), (2, 2)))))


@on_each_language
@pytest.mark.thorough("triton")
def test_random_packed_calls(request):
    for draw in seeds(request):
        dtype, kv_heads = draw.choice(DTYPES), draw.choice((1, 2))
        queries, keys = ([9, *draw.choices((0, 1, 6), k=2)][:: draw.choice((1, -1))] for _ in range(2))
        keys[queries.index(9)] += 4
        shapes = ((sum(queries), 2), *[(sum(keys), kv_heads)] * 2)
        args = [*(operand(draw, *shape, 16, dtype=dtype) for shape in shapes), offsets(queries), offsets(keys), 9, 13]
        options = options_for(draw, ((-1, -1), (-1, 0), (3, 0), (3, 3)), (2,))
        hold(flash_attn_varlen_func, packed_formula, args, options)


@pytest.mark.parametrize("options", [{}, {"causal": True, "window_size": (5, 0), "softcap": 2.0}])
def test_pages(options):
    queries, keys, table = [3, 0, 1, 7], [20, 5, 32, 4], torch.randperm(8).view(4, 2).int().to(DEVICE)
    q, pages = randn(11, 4, 16, dtype=torch.float32), randn(2, 8, 16, 2, 16, dtype=torch.float32)
    k, v = (torch.cat([x[row].flatten(0, 1)[:n] for row, n in zip(table, keys, strict=True)]) for x in pages)
    attend = functools.partial(flash_attn_varlen_func, return_attn_probs=True, **options)
    actual = attend(q, *pages, offsets(queries), offsets(keys), 7, 32, block_table=table)
    torch.testing.assert_close(actual, attend(q, k, v, offsets(queries), offsets(keys), tensor(7), tensor(32)))
    torch.testing.assert_close(actual[0], packed_formula(q, k, v, offsets(queries), offsets(keys), **options))
    if DEVICE == "cpu":
        with pytest.raises(IndexError):
            attend(q, *pages, offsets(queries), offsets(keys), 6, 32, block_table=table)


@pytest.mark.parametrize("slopes", [(4,), (2, 4)])
def test_the_lse(slopes):
    q, k = randn(2, 7, 4, 16, dtype=torch.float32), randn(2, 5, 2, 16, dtype=torch.float32)
    options = {"causal": True, "alibi_slopes": randn(*slopes, dtype=torch.float32).abs()}
    out, lse, probs = flash_attn_func(q, k, k, return_attn_probs=True, **options)
    torch.testing.assert_close(out, formula(q, k, k, **options))
    torch.testing.assert_close(lse[..., 2:], scores_of(q, k, **options).logsumexp(-1)[..., 2:])
    assert (lse[..., :2] == math.inf).all()
    assert probs.shape == (0,)


@pytest.mark.parametrize(
    ("queries", "options"),
    [(32, {}), (32, {"causal": True}), (40, {"causal": True}), (20, {"window_size": (9, 2), "softmax_scale": 0.1})],
)
@pytest.mark.parametrize("has_slopes", [False, True])
def test_dropout(queries, options, has_slopes):
    """With an identity for the values, the result is the weights themselves."""
    q, k = randn(2, queries, 4, 32, dtype=torch.float32), randn(2, 32, 2, 32, dtype=torch.float32)
    v = torch.eye(32, device=DEVICE)[None, :, None].expand_as(k)
    options = options | {"alibi_slopes": randn(2, 4, dtype=torch.float32, scale=0.1).abs() if has_slopes else None}
    weights, out = formula(q, k, v, **options), flash_attn_func(q, k, v, 0.25, **options)
    torch.testing.assert_close(out, weights / 0.75 * (out != 0))
    assert (out[weights != 0] == 0).float().mean().item() == pytest.approx(0.25, abs=0.04)


def test_compiles_into_one_graph():
    def both(q):
        starts = torch.arange(3, device=DEVICE) * 5
        packed = flash_attn_func(q, q, q, window_size=(2, 1)).flatten(0, 1)
        return flash_attn_varlen_func(packed, packed, packed, starts, starts, 5, 5, causal=True)

    args = [randn(2, 5, 2, 16).requires_grad_()]
    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    assert_identical(outcome(compiled, args, {}), outcome(both, args, {}))


@pytest.mark.parametrize(
    ("is_packed", "options", "error"),
    [
        (False, {"dropout_p": 0.1, "softcap": 2.0}, NotImplementedError),
        (False, {"dropout_p": 0.1, "deterministic": True}, NotImplementedError),
        (False, {"dropout_p": 0.1, "return_attn_probs": True}, NotImplementedError),
        (False, {"dropout_p": 1.0}, ValueError),
        (False, {"window_size": 4}, TypeError),
        (False, {"window_size": (-2, 0)}, ValueError),
        (False, {"softmax_scale": math.nan}, ValueError),
        (False, {"softcap": None}, TypeError),
        (False, {"alibi_slopes": (3, 2)}, ValueError),
        (False, {"k": (1, 5, 3, 16)}, ValueError),
        (False, {"v": (1, 4, 2, 16)}, ValueError),
        (False, {"q": (5, 2, 16)}, ValueError),
        (True, {"dropout_p": 0.1}, NotImplementedError),
        (True, {"window_size": (3, 1)}, NotImplementedError),
        (True, {"window_size": (3, -1)}, NotImplementedError),
        (True, {"alibi_slopes": (1, 2)}, NotImplementedError),
        (True, {"q": (1, 5, 2, 16)}, ValueError),
    ],
)
def test_what_is_refused_is_named(is_packed, options, error):
    arguments = dict.fromkeys("qkv", randn(5, 2, 16) if is_packed else randn(1, 5, 2, 16))
    if is_packed:
        arguments |= {"cu_seqlens_q": offsets([5]), "cu_seqlens_k": offsets([5]), "max_seqlen_q": 5, "max_seqlen_k": 5}
    arguments |= {name: randn(*x) if name in (*"qkv", "alibi_slopes") else x for name, x in options.items()}
    with pytest.raises(error, match=f"^{next(iter(options))}: expected"):
        (flash_attn_varlen_func if is_packed else flash_attn_func)(**arguments)
