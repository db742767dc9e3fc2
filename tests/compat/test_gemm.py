import functools

import pytest
import torch.nn.functional as F

from tests.helpers import check_gradients, randn, trainable
from tilegym import ops
from tilegym.testing import assert_close

pytestmark = pytest.mark.usefixtures("training")

_TANH_GELU = functools.partial(F.gelu, approximate="tanh")
ACTIVATIONS = {"silu": F.silu, "relu": F.relu, "gelu": _TANH_GELU, "gelu-tanh": _TANH_GELU}


def mlp():
    return randn(2, 9, 32), randn(40, 32, scale=0.2), randn(40, 32), randn(24, 40)


@pytest.mark.parametrize("act_type", ACTIVATIONS)
def test_linear_gluact_linear_is_its_formula(act_type):
    inputs = [x.float() for x in mlp()]
    x, gate, up, down = (x.double() for x in inputs)
    out = ops.linear_gluact_linear(*inputs, act_type, kernel_configs=None, backend="cutile")
    assert_close(out, (ACTIVATIONS[act_type](x @ gate.T) * (x @ up.T)) @ down.T)


@pytest.mark.parametrize(
    ("index", "blamed"), [(0, "weight_act"), (1, "weight_noact"), (2, "weight_noact"), (3, "weight2")]
)
def test_an_error_names_nvidias_argument(index, blamed):
    inputs = list(mlp())
    inputs[index] = inputs[index][1:] if index == 1 else inputs[index][..., 1:]
    with pytest.raises(ValueError, match=f"^{blamed}: expected"):
        ops.linear_gluact_linear(*inputs)


def test_an_unknown_activation_or_keyword():
    with pytest.raises(ValueError, match=r"^act_type: expected"):
        ops.linear_gluact_linear(*mlp(), "gelu_tanh")
    with pytest.raises(TypeError, match="use_magic"):
        ops.linear_gluact_linear(*mlp(), use_magic=True)


def test_linear_gluact_linear_trains():
    check_gradients(ops.linear_gluact_linear, *trainable(*mlp()), "relu")
