import torch
from torch import Tensor

from tilegym.kernels.pytorch.common import check_offsets, reference, shapes_must_be_static


@reference
def bmm(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Tensor:
    return torch.bmm(a.mT if transpose_a else a, b.mT if transpose_b else b)


@reference
def group_gemm(group_A: list[Tensor], group_B: list[Tensor], *, transpose_b: bool) -> list[Tensor]:
    return [a @ (b.T if transpose_b else b) for a, b in zip(group_A, group_B, strict=True)]


@reference
def ragged_bmm(a: Tensor, b: Tensor, offsets: Tensor, *, transpose_b: bool) -> Tensor:
    rows, weights = a.shape[0], b.mT if transpose_b else b
    check_offsets("offsets", offsets, rows)
    offsets, out = offsets.clamp(0, rows).cummax(0).values, a.new_zeros((rows, weights.shape[2]))
    if shapes_must_be_static(a):  # a graph cannot wait for the offsets, so each weight meets all rows and keeps its own
        places = torch.arange(rows, device=a.device)[:, None]
        for group, weight in enumerate(weights.unbind()):
            is_own = (offsets[group] <= places) & (places < offsets[group + 1])
            out = torch.where(is_own, torch.where(is_own, a, 0) @ weight, out)
        return out
    _, *groups, _ = a.tensor_split(bounds := offsets.tolist())
    products = (group @ weight for group, weight in zip(groups, weights.unbind(), strict=True))
    return torch.cat((out[: bounds[0]], *products, out[bounds[-1] :]))
