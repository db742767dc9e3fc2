"""Which projections "auto" leaves to cuBLAS on an H100, and on other GPUs."""

from types import SimpleNamespace

import pytest
import torch

from tilegym.backend.op import get_op
from tilegym.backend.selector import load_built_in_backends
from tilegym.kernels.shared import defers

pytestmark = pytest.mark.usefixtures("kernels")


def is_deferred(op, backend, rows, n, k, trains=False, dtype=torch.bfloat16):
    x = SimpleNamespace(is_cuda=True, shape=(rows, k), dtype=dtype, get_device=lambda: 0)
    weight = torch.empty(n, k, dtype=dtype, device="meta", requires_grad=trains)
    load_built_in_backends()
    norm = (None, 1e-6) if op.startswith("norm") else ()
    with torch.enable_grad():
        return get_op(op).implementations[backend].defers(x, *norm, weight) is not None


@pytest.mark.kernel_backends("cutile", "triton")
@pytest.mark.parametrize(
    ("op", "n", "k", "trains", "on_cutile", "on_triton"),
    [
        ("linear", 3584, 18944, False, [129, 256, 257, 512, 513], [17, 128, 129, 256, 257, 512, 513]),
        ("linear", 896, 4864, False, [257, 512, 513], [17, 128, 129, 256, 257, 512, 513]),
        ("norm_gated_linear", 18944, 3584, False, [], [17, 128, 129, 256, 257]),
        ("gated_linear", 18944, 3584, True, [17, 128, 129, 256, 257], [17, 128, 129, 256, 257]),
        ("norm_qkv", 3584, 3584, False, [513], [128, 129, 256, 257, 512, 513]),
    ],
)
def test_the_row_counts_that_go_to_cublas(op, n, k, trains, on_cutile, on_triton, kernel_backend, monkeypatch):
    monkeypatch.setattr(defers, "_arch", lambda index: 90)
    counts = (16, 17, 128, 129, 256, 257, 512, 513)
    deferred = [rows for rows in counts if is_deferred(op, kernel_backend, rows, n, k, trains)]
    assert deferred == (on_cutile if kernel_backend == "cutile" else on_triton)


@pytest.mark.kernel_backends("cutile", "triton")
@pytest.mark.parametrize("arch", [0, 80, 86, 89, 100, 120])
@pytest.mark.parametrize("op", ["linear", "gated_linear", "norm_linear", "norm_gated_linear", "norm_qkv"])
def test_other_gpus_take_the_products_of_decoding_and_no_others(op, arch, kernel_backend, monkeypatch):
    monkeypatch.setattr(defers, "_arch", lambda index: arch)

    def taken(**options):
        counts = (1, 16, 17, 64, 65, 512, 4096)
        return [rows for rows in counts if not is_deferred(op, kernel_backend, rows, 3584, 3584, **options)]

    assert taken() == ([1, 16, 17, 64] if kernel_backend == "cutile" or op == "norm_qkv" else [1, 16])
    assert taken(trains=True) == taken(dtype=torch.float32) == []


@pytest.mark.parametrize("arch", [86, 90])
def test_a_transposed_input_counts_by_the_rows_of_the_result(arch, monkeypatch):
    monkeypatch.setattr(defers, "_arch", lambda index: arch)
    with torch._subclasses.FakeTensorMode():
        few, many, weight = (torch.empty(4096, n, dtype=torch.bfloat16, device="cuda") for n in (8, 32, 4096))
        assert defers.matmul(few, weight, True, True) is None
        assert defers.matmul(many, weight, True, True) is not None
