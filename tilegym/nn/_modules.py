from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tilegym import ops
from tilegym.nn._fusion import run_gated_mlp
from tilegym.ops._checks import check_activation, checked_float

Device = torch.device | str | None


class RMSNorm(nn.Module):
    """`ops.rms_norm` with a weight that starts at a gain of 1.

    `norm(x)` takes `[..., *normalized_shape]` in any float dtype, and returns that shape and dtype. `norm(x, residual)`
    returns `(norm(x + residual), x + residual)`.

    Args:
        normalized_shape: the trailing sizes that the mean is over, and the weight's shape.
        eps: is added to the mean square.
        offset: is added to the weight. Gemma's norm has 1.
        device, dtype: the weight's.

    Raises:
        TypeError, ValueError: `eps` or `offset` is no finite float, or `eps` is negative.

    Example:
        >>> normed, total = tilegym.nn.RMSNorm(2, eps=0.0)(torch.tensor([1.0, -1.0]), torch.tensor([3.0, -3.0]))
        >>> normed.tolist(), total.tolist()
        ([1.0, -1.0], [4.0, -4.0])
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-6,
        *,
        offset: float = 0.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.offset = checked_float("eps", eps, 0.0), checked_float("offset", offset)
        self.weight = nn.Parameter(torch.empty(normalized_shape, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 1 - self.offset)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        """With a residual, `(norm(x + residual), x + residual)` in one pass."""
        if residual is not None and residual.dtype == x.dtype and self.weight.ndim == 1:
            return ops.add_rms_norm(x, residual, self.weight, self.eps, offset=self.offset)
        total = x if residual is None else x + residual  # under autocast, in the stream's precision
        normed = ops.rms_norm(total, self.weight.shape, self.weight, self.eps, offset=self.offset)
        return normed if residual is None else (normed, total)

    def extra_repr(self) -> str:
        return f"{tuple(self.weight.shape)}, eps={self.eps}, offset={self.offset}"


class GatedMLP(nn.Module):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`, with the parameter names of transformers' MLPs.

    A projection with a bias, an adapter, a hook or a shard is called as it is. The others are fused.

    `mlp(x)` takes `[...,hidden_size]` in the weights' dtype, and returns that shape and dtype.

    Args:
        hidden_size, intermediate_size: the widths of x and of the gate.
        activation: "silu", "gelu" or "gelu_tanh".
        bias: whether the three projections have one.
        device, dtype: the weights'.

    Raises:
        ValueError: the activation is unknown.

    Example:
        >>> tilegym.nn.GatedMLP(64, 256)(torch.randn(2, 5, 64)).shape
        torch.Size([2, 5, 64])
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: str = "silu",
        bias: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_activation(activation)
        self.activation = activation
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return run_gated_mlp(self, x, self.activation)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


class FusedLinearCrossEntropyLoss(nn.Module):
    """`ops.fused_linear_cross_entropy` with its settings. It is given the head's weight, which may be a tied one.

    `loss(hidden_states, weight, target, bias=None)` takes `[...,H]`, `[V,H]`, integers `[...]` and `[V]`. It returns
    the fp32 loss, and raises what the op raises.

    Args:
        ignore_index: as in the op, and so are `reduction`, `softcap`, `label_smoothing` and `chunk_size`.

    Example:
        >>> loss = tilegym.nn.FusedLinearCrossEntropyLoss(reduction="none")
        >>> loss(torch.randn(2, 8), torch.zeros(4, 8), torch.tensor([3, -100]))
        tensor([1.3863, 0.0000])
    """

    def __init__(
        self,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        softcap: float | None = None,
        label_smoothing: float = 0.0,
        chunk_size: int | None = None,
    ) -> None:
        super().__init__()
        self.ignore_index, self.reduction, self.chunk_size = ignore_index, reduction, chunk_size
        self.softcap, self.label_smoothing = softcap, label_smoothing

    def forward(self, hidden_states: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None) -> Tensor:
        settings = (self.ignore_index, self.chunk_size, self.reduction)
        return ops.fused_linear_cross_entropy(
            hidden_states, weight, target, bias, *settings, softcap=self.softcap, label_smoothing=self.label_smoothing
        )
