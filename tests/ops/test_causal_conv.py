import pytest
import torch
import torch.nn.functional as F

import tilegym
from tests.helpers import assert_identical, check, cutile_only, each_backend, each_dtype, off_by_one, randn, tensor
from tilegym import ops
from tilegym.testing import assert_close
from tilegym.testing.accuracy import gradients_of

pytestmark = [pytest.mark.usefixtures("kernels"), cutile_only]

LAYOUTS = {
    "channels last": lambda x: x.mT.contiguous().mT,
    "tokens last": lambda x: x,
    "unaligned": lambda x: off_by_one(x.mT).mT,
    "every second token": lambda x: torch.stack((x, x), -1)[..., 0],
}


def torchs(x, weight, bias, initial_state):
    joined = torch.cat((initial_state, x), 2)
    return F.silu(F.conv1d(joined, weight[:, None], bias, groups=x.shape[1]))[..., -x.shape[2] :]


@each_backend
def test_known_values(backend):
    x, weight, state = tensor([[[1.0, 2.0]]]), tensor([[100.0, 10.0, 1.0]]), tensor([[[7.0, 8.0, 9.0]]])
    assert_identical(ops.causal_conv1d(x, weight, tensor([0.5]), backend=backend), tensor([[[1.5, 12.5]]]))
    assert_identical(ops.causal_conv1d_update(x, state, weight, backend=backend), tensor([[[891.0, 912.0]]]))
    assert_identical(state, tensor([[[9.0, 1.0, 2.0]]]))


def test_the_reference_and_its_gradients_are_torchs():
    inputs = [randn(*shape, dtype=torch.float64).requires_grad_() for shape in ((2, 5, 9), (5, 4), (5,), (2, 5, 6))]

    def ours(x, weight, bias, state):
        return ops.causal_conv1d(x, weight, bias, activation="silu", initial_state=state)

    incoming = (randn(2, 5, 9, dtype=torch.float64),)
    torch.testing.assert_close(ours(*inputs), torchs(*inputs))
    torch.testing.assert_close(gradients_of(ours, incoming, *inputs), gradients_of(torchs, incoming, *inputs))


@each_dtype
@pytest.mark.parametrize("layout", LAYOUTS)
def test_ragged_sizes_in_any_layout(layout, dtype):
    shape = (2, 261, 83) if layout in ("channels last", "unaligned") else (2, 5, 261)
    x, weight = LAYOUTS[layout](randn(*shape, dtype=dtype)), randn(shape[1], 4, dtype=dtype)
    state = randn(*shape[:2], 3, dtype=dtype)
    out = check(ops.causal_conv1d, x, weight, weight[:, 0], activation="silu", initial_state=state)
    assert out.stride() == ops.causal_conv1d(x, weight, backend="pytorch").stride()
    assert (out.stride(1) == 1) == (x.stride(1) == 1)


@pytest.mark.parametrize(("taps", "activation"), [(1, None), (2, "gelu"), (3, "gelu_tanh"), (8, None)])
def test_any_filter_in_fp32_beside_bf16(taps, activation):
    weight, state = randn(12, taps, dtype=torch.float32), randn(1, 12, taps - 1, dtype=torch.float32)
    check(ops.causal_conv1d, randn(1, 18, 12).mT, weight, activation=activation, initial_state=state)


@each_backend
@pytest.mark.parametrize(("taps", "length"), [(4, 3), (4, 4), (3, 11), (1, 0)])
def test_updates_continue_the_sequence(taps, length, backend):
    x, weight, bias = randn(2, length + 27, 260).mT, randn(260, taps), randn(260)
    whole = ops.causal_conv1d(x, weight, bias, activation="silu", backend=backend)
    cache = F.pad(x[..., :length], (1, 1), value=77.0)
    state, start = cache[..., 1:-1], length
    for tokens in (1, 0, 2, 1, 23):
        stop = start + tokens
        out = ops.causal_conv1d_update(x[..., start:stop], state, weight, bias, activation="silu", backend=backend)
        assert_close(out, whole[..., start:stop])
        assert_identical(state, x[..., stop - length : stop])
        start = stop
    assert (cache[..., 0] == 77).all()
    assert (cache[..., -1] == 77).all()


def test_nan_reaches_only_the_tokens_that_see_it():
    x, state = randn(1, 20, 8).mT, randn(1, 8, 5)
    x[..., 9] = state[..., :2] = torch.nan
    out = ops.causal_conv1d(x, randn(8, 4), initial_state=state, backend="cutile")
    assert out.isnan().any(1)[0].nonzero()[:, 0].tolist() == [9, 10, 11, 12]


def test_a_compiled_update_writes_the_state():
    x, state, weight = randn(1, 8, 1), randn(1, 8, 4), randn(8, 4)
    expected = torch.cat((state[..., 1:], x), 2)
    torch.compile(lambda *args: ops.causal_conv1d_update(*args), fullgraph=True, backend="aot_eager")(x, state, weight)
    assert_identical(state, expected)


def test_a_long_filter_goes_to_the_reference():
    assert tilegym.explain(ops.causal_conv1d, randn(1, 4, 9), randn(4, 9)).backend == "pytorch"


@pytest.mark.parametrize(
    ("length", "taps", "activation", "message"),
    [(2, 4, None, "conv_state: expected at least W - 1"), (3, 0, None, "weight: "), (3, 4, "swish", "activation: ")],
)
def test_bad_input(length, taps, activation, message):
    with pytest.raises(ValueError, match=message):
        ops.causal_conv1d_update(randn(2, 4, 1), randn(2, 4, length), randn(4, taps), activation=activation)


@pytest.mark.parametrize(("numbers", "error"), [([[0, 1]], ValueError), ([[0.0, 0.0, 1.0]], TypeError)])
def test_bad_documents(numbers, error):
    with pytest.raises(error, match="seq_idx: expected"):
        ops.causal_conv1d(randn(1, 4, 3), randn(4, 2), seq_idx=tensor(numbers))


def test_a_state_that_rows_share_is_refused():
    with pytest.raises(ValueError, match="expanded"):
        ops.causal_conv1d_update(randn(2, 4, 1), randn(1, 4, 3).expand(2, 4, 3), randn(4, 4))


@pytest.mark.large
def test_past_32_bit_offsets():
    x, weight = torch.randn(1, 2**19 + 5, 4096, dtype=torch.bfloat16, device="cuda").mT, randn(4096, 4)
    alone = ops.causal_conv1d(x[..., -40:], weight, backend="cutile")
    assert_close(ops.causal_conv1d(x, weight, backend="cutile")[..., -37:], alone[..., 3:])
