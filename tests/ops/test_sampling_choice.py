import pytest
import torch
import transformers

from tests.helpers import (
    DEVICE,
    assert_identical,
    cutile_only,
    each_backend,
    each_dtype,
    off_by_one,
    on_hopper,
    randn,
    tensor,
)
from tests.ops.test_sampling import by_formula, mixed_rows
from tilegym import ops

pytestmark = [
    pytest.mark.usefixtures("kernels"),
    pytest.mark.kernel_backends("cutile", *["cuda"] * on_hopper()),
    each_backend,
]

QWEN = {"temperature": 0.7, "top_k": 20, "top_p": 0.8137}


def delays_for(scores, power=1):
    """A high power lets the unlikely tokens win too, which shows where the cut lies."""
    return (torch.empty(scores.shape, device=DEVICE).exponential_() + 1e-3) ** power


def by_racing(scores, delays, temperature=1.0, top_k=None, top_p=None, min_p=None):
    scores = by_formula(scores.float() / temperature, top_k, top_p).double()
    if min_p is not None:
        scores = transformers.MinPLogitsWarper(min_p)(None, scores)
    tokens = (scores.softmax(1) / delays).argmax(1)
    return torch.stack((tokens, torch.ones_like(tokens)))


@each_dtype
@pytest.mark.parametrize("vocabulary", [1, 8, 1003, 9000])
@pytest.mark.served_by_cuda(vocabulary=(8, 9000))
def test_greedy_search_is_argmax(vocabulary, dtype, backend):
    scores = randn(9, vocabulary, dtype=dtype).round()  # so the best tie
    scores[0], scores[1], scores[2, -1] = -torch.inf, -3, 99
    scores[3, vocabulary // 2 :: 5], scores[4, -1], scores[5, vocabulary // 3 :] = torch.nan, -torch.nan, torch.inf
    scores[3, 0], scores[6], scores[6, : vocabulary // 2] = torch.inf, 0.0, -0.0
    tokens, soundness = ops.choose_tokens(scores, backend=backend)
    assert_identical(tokens, scores.argmax(1))
    assert soundness.tolist() == [0, 1, 1, 0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    "options",
    [
        {},
        QWEN,
        {"temperature": 1.3, "min_p": 0.0513},
        {"top_k": 1},
        {"top_k": 128, "top_p": 0.9513, "min_p": 0.0137},
        {"top_k": 20, "top_p": 0.0},
        {"top_k": 700},
        {"top_p": 0.3137},
    ],
    ids=str,
)
@pytest.mark.parametrize("power", [1, 8])
@pytest.mark.served_by_cuda
def test_the_winner_is_the_likeliest_for_its_delay(options, power, backend):
    scores = mixed_rows(5000)
    delays = delays_for(scores, power)
    assert_identical(
        ops.choose_tokens(scores, delays, **options, backend=backend), by_racing(scores, delays, **options)
    )


@pytest.mark.parametrize("options", [{}, QWEN], ids=str)
@pytest.mark.served_by_cuda
def test_qwens_vocabulary_of_bf16_logits(options, backend):
    scores = randn(2, 152064, scale=3)
    scores[1, :300] += 9  # as frequent tokens lie together
    delays = delays_for(scores, 4)
    assert_identical(
        ops.choose_tokens(scores, delays, **options, backend=backend), by_racing(scores, delays, **options)
    )


@pytest.mark.served_by_cuda
def test_a_seed_draws_what_multinomial_draws(backend):
    scores = randn(16, 1000, dtype=torch.float32, scale=2)
    scores[8:] += 1e6
    torch.manual_seed(0)
    expected = torch.multinomial(scores.softmax(1), 1)[:, 0]
    torch.manual_seed(0)
    assert_identical(ops.choose_tokens(scores, torch.empty_like(scores).exponential_(), backend=backend)[0], expected)


@pytest.mark.parametrize("options", [{}, QWEN], ids=str)
@pytest.mark.served_by_cuda
def test_a_row_that_is_no_distribution_is_marked(options, backend):
    scores = randn(4, 704, dtype=torch.float32)
    scores[0, 600], scores[1, 9], scores[2] = torch.nan, torch.inf, -torch.inf
    delays = delays_for(scores)
    actual = ops.choose_tokens(scores, delays, **options, backend=backend)
    assert actual[:, :3].tolist() == [[600, 9, 0], [0, 0, 0]]
    assert_identical(actual[:, 3:], by_racing(scores[3:], delays[3:], **options))


def test_strided_inputs(backend):
    wide = randn(3, 2, 800, dtype=torch.float32)
    delays = delays_for(wide)
    for view in (lambda x: x[:, 1], lambda x: x[:, 0, :400], lambda x: off_by_one(x[:, 0]), lambda x: x[:, 0, ::2]):
        actual = ops.choose_tokens(view(wide), view(delays), **QWEN, backend=backend)
        assert_identical(actual, by_racing(view(wide), view(delays), **QWEN))


@cutile_only
@each_dtype
@pytest.mark.parametrize(("vocabulary", "length"), [(5, 1), (1003, 0), (9000, 1300)])
def test_the_penalty_is_transformers_own(vocabulary, length, dtype, backend):
    scores, ids = randn(3, vocabulary, dtype=dtype), torch.randint(vocabulary + 2, (3, length), device=DEVICE)
    scores[0, 0], ids[:, :1] = -torch.inf, 0
    expected = transformers.RepetitionPenaltyLogitsProcessor(1.05)(ids, scores.float())
    padded = torch.cat((ids, tensor([[-1, -(2**32), 2**32 + 1]] * 3)), 1)
    for given in (ids, ids.int(), padded):
        # On the CPU PyTorch divides, and on a GPU it multiplies as the kernel does.
        actual = ops.repetition_penalty(scores, given, 1.05, backend=backend)
        torch.testing.assert_close(actual, expected, rtol=0 if scores.is_cuda else 2e-7, atol=0)
