"""Indices that come as data never lead out of bounds, whatever they hold. The result may then be anything.

The emulators raise on such an access, canaries show a write, and `test_sanitizer.py` runs this under memcheck.
"""

import pytest
import torch

from tests.calls import CALLS, TRAINABLE, call_of, training_call_of
from tests.helpers import tensor, under_test
from tilegym import ops
from tilegym.backend.implementation import tensors_in
from tilegym.testing.accuracy import as_tuple

pytestmark = pytest.mark.usefixtures("training")

WILD = (-(2**31), -70000, -2, 7, 97, 70000, 2**31 - 1)
WILDER = (*WILD, -(2**63), 2**31, 2**32 + 1, 2**63 - 1)


def indices_in(args, kwargs):
    """A quantised weight's codes are none."""
    values = [x for x in (*args, *kwargs.values()) if not isinstance(x, ops.QuantizedWeight)]
    return [x for x in tensors_in(*values) if not x.is_floating_point()]


@pytest.mark.parametrize("name", ["attention", *(name for name in CALLS if indices_in(*call_of(name)[1:]))])
def test_no_access_is_out_of_bounds(name, canaries):
    would_stop = name.endswith(("cross_entropy", "log_probs"))
    trains = name in TRAINABLE and under_test() != "cuda" and not would_stop
    op, args, kwargs = (training_call_of if trains else call_of)(name)[:3]
    if name == "attention":
        kwargs |= {"kv_lens": tensor([9, 20]), "q_offset": tensor([3, 0]), "segment_ids": tensor([[0] * 20] * 2)}
    for indices in indices_in(args, kwargs):
        sound, wild = indices.clone(), torch.tensor(WILD if indices.dtype == torch.int32 else WILDER)
        for share in (0.3, 1, 1):
            drawn = wild[torch.randint(len(wild), sound.shape)]
            indices.copy_(torch.where(torch.rand(sound.shape) < share, drawn, sound.cpu()))
            results = [x for x in as_tuple(op(*args, **kwargs, backend=under_test())) if x.requires_grad]
            torch.autograd.backward(results, [torch.ones_like(x) for x in results])
        indices.copy_(sound)
    assert all((canary == 77).all() for canary in canaries)
