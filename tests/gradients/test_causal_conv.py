import pytest
import torch

from tests.helpers import check_gradients, cutile_only, each_dtype, randn, tensor, trainable
from tests.ops.test_causal_conv import LAYOUTS
from tilegym import ops
from tilegym.testing import assert_close
from tilegym.testing.accuracy import gradients_of

pytestmark = [pytest.mark.usefixtures("training"), cutile_only]


@each_dtype
def test_several_blocks_along_each_axis(dtype):
    x, weight, bias, state = trainable(
        *(randn(*x, dtype=dtype) for x in ((2, 131, 133), (133, 4), (133,), (2, 133, 6)))
    )
    check_gradients(
        ops.causal_conv1d, x.mT.detach().requires_grad_(), weight, bias, activation="silu", initial_state=state
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(layout):
    check_gradients(ops.causal_conv1d, *trainable(LAYOUTS[layout](randn(2, 5, 37)), randn(5, 3)))


@pytest.mark.parametrize("tokens", [1, 2, 40])
@pytest.mark.parametrize(("taps", "activation"), [(1, "silu"), (2, "gelu"), (3, "gelu_tanh"), (8, None)])
def test_any_filter_in_fp32_beside_bf16(taps, activation, tokens):
    weight, state = randn(12, taps, dtype=torch.float32), randn(1, 12, max(taps - 1, 1), dtype=torch.float32)
    x, weight, state = trainable(randn(1, tokens, 12).mT, weight, state)
    check_gradients(ops.causal_conv1d, x, weight, activation=activation, initial_state=state)


# Documents start around the ends of runs and of blocks, and some are shorter than the filter. A number may come again.
LENGTHS = (2, 1, 1, 27, 1, 2, 93, 2, 6)
NUMBERS = [number % 2 for number, length in enumerate(LENGTHS) for _ in range(length)]


@pytest.mark.parametrize(("taps", "dtype"), [(1, torch.bfloat16), (4, torch.bfloat16), (8, torch.float32)])
def test_packed_documents(taps, dtype):
    x, weight, state = trainable(*(randn(*x, dtype=dtype) for x in ((2, 6, 135), (6, taps), (2, 6, 7))))
    seq_idx = tensor([NUMBERS, [5] * 100 + [6] * 35], torch.int32)
    gradients = check_gradients(ops.causal_conv1d, x, weight, activation="silu", initial_state=state, seq_idx=seq_idx)
    assert not gradients[2][1].any()  # the state has the number 0


@pytest.mark.parametrize("backend", ["cutile", "pytorch"])
def test_each_document_is_as_if_alone(backend):
    x, *rest = (randn(*shape, dtype=torch.float32) for shape in ((1, 135, 6), (6, 4), (6,), (1, 6, 3)))
    inputs = trainable(x.mT, *rest)

    def packed(x, weight, bias, state):
        options = {"initial_state": state, "seq_idx": tensor([NUMBERS])}
        return ops.causal_conv1d(x, weight, bias, activation="silu", **options, backend=backend)

    def alone(x, weight, bias, state):
        documents = zip(x.split(LENGTHS, 2), [state, *[None] * 8], strict=True)
        options = {"activation": "silu", "backend": "pytorch"}
        return torch.cat([ops.causal_conv1d(x, weight, bias, initial_state=s, **options) for x, s in documents], 2)

    incoming = (torch.randn_like(inputs[0]),)
    actual, expected = ((run(*inputs), *gradients_of(run, incoming, *inputs)) for run in (packed, alone))
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair)


def test_nan_stays_within_its_document():
    x, seq_idx = randn(1, 12, 8).mT, tensor([[0] * 4 + [1] * 4 + [2] * 4])
    x[..., 4:8] = torch.nan
    out = ops.causal_conv1d(x.requires_grad_(), randn(8, 4), activation="silu", seq_idx=seq_idx, backend="cutile")
    for result in (out, *torch.autograd.grad(out, x, torch.ones_like(out))):
        assert result.isnan().any(1)[0].nonzero()[:, 0].tolist() == [4, 5, 6, 7]
