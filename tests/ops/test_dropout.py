import math

import cuda.tile as ct
import pytest
import torch

from tests.helpers import (
    DEVICE,
    assert_identical,
    cutile_only,
    each_backend,
    each_dtype,
    off_by_one,
    randn,
    tensor,
    under_test,
)
from tilegym import ops
from tilegym.configs.cutile import RowTile
from tilegym.kernels.cutile.dropout import philox
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.pytorch import dropout as references
from tilegym.testing import assert_close

pytestmark = [pytest.mark.usefixtures("kernels"), cutile_only]

# Random123's known answers for Philox4x32-10: the counter, the key and the result.
KNOWN_ANSWERS = [
    "00000000 00000000 00000000 00000000  00000000 00000000  6627e8d5 e169c58d bc57ac4c 9b00dbd8",
    "ffffffff ffffffff ffffffff ffffffff  ffffffff ffffffff  408f276d 41c83b0e a20bc7c6 6d5451fd",
    "243f6a88 85a308d3 13198a2e 03707344  a4093822 299f31d0  d16cfe09 94fdcceb 5001e420 24126ea1",
]


@Kernel
def run_philox(first_block: int, tile: ct.Constant[RowTile], words: ct.Array, out: ct.Array):
    a, b, c, d, left_key, right_key = tuple(ct.load(words, (i,), (1,)) for i in ct.static_iter(range(6)))
    results = philox((a, b, c, d), (left_key, right_key))
    for i in ct.static_iter(range(4)):
        ct.store(out, (i,), results[i])


@pytest.mark.parametrize("line", KNOWN_ANSWERS, ids=["zeros", "ones", "pi"])
def test_philox_gives_the_published_answers(line):
    words, out = tensor([int(word, 16) for word in line.split()]), tensor([0] * 4, torch.int32)
    assert_identical(references.philox(words[:4], words[4:6]), words[6:])
    run_philox.launch(1, RowTile(1, 1), words[:6].int(), out)
    assert_identical(out, words[6:].int())


@each_backend
def test_element_i_takes_word_i_of_the_seeds_stream(backend):
    words = [references.philox(tensor([run, 0, 0, 0]), tensor([0x89ABCDEF, 0xF1234567])) for run in (0, 1, 2, 512)]
    expected = (torch.cat(words) >> 8) / 2**24 >= 0.5
    kept = ops.dropout(torch.ones(2052, device=DEVICE), 0xF123456789ABCDEF, backend=backend) != 0
    assert_identical(torch.cat((kept[:12], kept[-4:])), expected)


@each_backend
def test_p_is_held_to_24_bits(backend):
    """The first word of seed 0 is 0x6627e8d5."""
    for top_bits, is_kept in ((0x6627E8, True), (0x6627E9, False)):
        assert bool(ops.dropout(tensor(1.0), 0, top_bits / 2**24, backend=backend)) == is_kept


@each_dtype
@pytest.mark.parametrize("seed", [1, -(2**63), 2**64 - 1])
def test_the_kernel_and_the_reference_agree_bit_for_bit(seed, dtype):
    x = randn(3, 1001, dtype=dtype)
    assert_identical(ops.dropout(x, seed, 0.3, backend=under_test()), ops.dropout(x, seed, 0.3, backend="pytorch"))


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_a_share_p_is_dropped_and_the_rest_scaled(p):
    x = randn(20000, dtype=torch.float32)
    out = ops.dropout(x, 7, p, backend=under_test())
    assert abs((out == 0).float().mean() - p) < 4 * math.sqrt(p * (1 - p) / 20000)
    assert_close(out[out != 0], x[out != 0].double() / (1 - p))


@pytest.mark.parametrize("other", [8, 7 + 2**32])
def test_other_seeds_give_independent_masks(other):
    first, second = (ops.dropout(randn(4096), seed, backend=under_test()) == 0 for seed in (7, other))
    assert abs((first == second).float().mean() - 0.5) < 0.04


@each_backend
def test_the_mask_follows_the_flat_index_and_not_the_layout(backend):
    x = randn(7, 4, 30)
    mask = ops.dropout(torch.ones(x.numel(), device=DEVICE), 5, backend=backend).bfloat16()
    for view in (x, x[..., ::3], x.transpose(0, 2), off_by_one(x), x[0, 0, :1].expand(9)):
        assert_identical(ops.dropout(view, 5, backend=backend), view * mask[: view.numel()].view(view.shape))


@each_backend
def test_the_ends_of_p(backend):
    x = tensor([1.5, -2.0, math.inf] * 100)
    assert_identical(ops.dropout(x, 3, 0, backend=backend), x)
    for p in (1.0, 1.5):
        assert_identical(ops.dropout(x, 3, p, backend=backend), torch.zeros_like(x))
    assert ops.dropout(x, 3, 1.0, training=False, backend=backend) is x
    assert x[0] == 1.5


@each_backend
@pytest.mark.parametrize("step", [1, 2])
def test_in_place(step, backend):
    space = randn(3000)
    x, expected, version = space[5:2500:step], space.clone(), space._version
    expected[5:2500:step] = ops.dropout(x, 3, backend="pytorch")
    assert ops.dropout(x, 3, inplace=True, backend=backend) is x
    assert_identical(space, expected)
    assert space._version > version


@pytest.mark.thorough
@each_backend
def test_new_seeds_are_not_compiled_again(backend):
    torch.compiler.reset()
    x, compiled = randn(100), torch.compile(lambda x, seed: ops.dropout(x, seed, backend=backend), fullgraph=True)
    for count, seed in enumerate((2, 3, 4, 2**40 + 5)):
        with torch.compiler.set_stance("default" if count < 2 else "fail_on_recompile"):
            assert_identical(compiled(x, seed), ops.dropout(x, seed, backend="pytorch"))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("seed", 2**64, ValueError),
        ("seed", 1.0, TypeError),
        ("p", -0.1, ValueError),
        ("p", math.nan, ValueError),
        ("training", None, TypeError),
        ("inplace", 1, TypeError),
    ],
)
def test_bad_input(name, value, error):
    with pytest.raises(error, match=f"^{name}: expected"):
        ops.dropout(randn(8), **{"seed": 1, name: value})


@pytest.mark.large
def test_past_2_to_the_31_elements():
    x = torch.ones(2**31 + 4096, dtype=torch.bfloat16, device=DEVICE)
    runs = torch.arange(2**29, 2**29 + 1024, device=DEVICE)
    words = references.philox(torch.stack((runs, *[runs * 0] * 3), -1), tensor([5, 0])).flatten()
    assert_identical(ops.dropout(x, 5, backend=under_test())[-4096:] != 0, words >= 2**31)
