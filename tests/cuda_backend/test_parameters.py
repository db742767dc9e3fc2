import ctypes
import weakref

import torch

from tilegym.kernels.cuda import parameters
from tilegym.kernels.cuda.parameters import Parameters, tensors_of
from tilegym.kernels.cuda.tensor_maps import TensorMap


def test_kept_parameters_follow_other_tensors_and_hold_none(monkeypatch):
    monkeypatch.setattr(
        parameters, "encode", lambda address, shape, _, rows: (ctypes.c_int64 * 3)(address, *shape, rows)
    )

    def arguments(x, y):
        return x, ctypes.c_int64(-5), (7, None, (y, 8), x), TensorMap(y, 64), None

    first = torch.zeros(3)
    kept, reference = Parameters(arguments(first, torch.zeros(9))), weakref.ref(first)
    del first
    assert reference() is None
    for x, y in [(torch.zeros(3), torch.zeros(9)) for _ in range(2)]:
        kept.point_at(tensors_of(arguments(x, y)))
        places = zip((ctypes.c_void_p * 5).from_address(kept.address), (1, 1, 5, 3, 1), strict=True)
        found = [list((ctypes.c_int64 * size).from_address(place)) for place, size in places]
        assert found == [[x.data_ptr()], [-5], [7, 0, y.data_ptr(), 8, x.data_ptr()], [y.data_ptr(), 9, 64], [0]]
