"""What the launchers of the kernels over `row_stream.cuh` share."""

from ctypes import c_int32
from typing import Any

from torch import Tensor

from tilegym.backend.implementation import tensors_in
from tilegym.backend.launching import state
from tilegym.backend.tracing import is_traced
from tilegym.configs.cuda import row_stream as configs
from tilegym.kernels.cuda.launch import ELEMENTS, get_kernel
from tilegym.kernels.cuda.tensor_maps import aligned
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.operands import starts_aligned


def launch_rows(
    function: tuple[str, str],
    x: Tensor,
    results: int,
    rows_each: int,
    team: configs.Team,
    *arguments: Any,
    has_copies: bool,
    **macros: Any,
) -> None:
    """Each of the `results` takes that many rows. If it `has_copies` of its constants, it must not start early."""
    layout = configs.layout(gpu_of(x), results, rows_each, team)
    macros |= {"ELEMENT": ELEMENTS[x.dtype], "WARPS": layout.warps, "TEAM": team.warps, "WIDTH": team.width}
    kernel = get_kernel(*function, awaits_inputs=not has_copies, **macros)
    arguments = (*arguments, c_int32(layout.stages))
    kernel.launch(x.get_device(), layout.blocks, 32 * layout.warps, layout.shared_bytes, *arguments)


def problem_with(x: Tensor, *others: Tensor | None, most_rows: int = 1) -> str | None:
    """Of the rows, and the weights and vectors that meet them."""
    tensors = tensors_in(x, *others)
    if x.element_size() != 2 or any(each.dtype != x.dtype for each in tensors):
        return "it takes bf16 and fp16, and one dtype for all"
    if x.numel() > most_rows * x.shape[-1] or any(each.numel() == 0 for each in tensors):
        return f"it takes {'one row' if most_rows == 1 else f'up to {most_rows} rows'} of this size, and nothing empty"
    if x.shape[-1] % 8 or x.shape[-1] > configs.DEEPEST:
        return f"it takes a K of up to {configs.DEEPEST} that is a multiple of 8"
    return None if all(each.is_contiguous() for each in tensors) else "it takes contiguous tensors"


def on_boundary(x: Tensor | None) -> Tensor | None:
    return None if x is None else aligned(x)


def are_aligned(*values: Any) -> bool:
    return all(map(starts_aligned, tensors_in(*values)))


def defers_outside_a_step(*args: Any, **options: Any) -> str | None:
    if is_traced() or not state.is_chained:
        return "it gains only by starting early, within the engine's steps"
    return (
        None if are_aligned(*args, *options.values()) else "it would copy a tensor that starts off a 16-byte boundary"
    )
