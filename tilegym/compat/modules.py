"""NVIDIA's modules, which take the constructor arguments of the transformers classes that they stand in for."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from tilegym import nn, ops
from tilegym._activations import GELUS
from tilegym.compat._spelling import spelling_of, with_backend
from tilegym.nn._fusion import run_gated_mlp
from tilegym.ops._checks import check_choice

Module = TypeVar("Module", bound=torch.nn.Module)


class RMSNorm(nn.RMSNorm):
    """Scales by `weight + offset`, where the weight starts as ones."""

    backend: str | None = None

    def __init__(self, hidden_size: int, eps: float = 1e-6, offset: float = 0.0) -> None:
        super().__init__(hidden_size, eps, offset=offset)
        self.hidden_size = hidden_size

    @property
    def variance_epsilon(self) -> float:
        return self.eps

    @variance_epsilon.setter
    def variance_epsilon(self, eps: float) -> None:
        self.eps = eps

    def reset_parameters(self) -> None:
        torch.nn.init.ones_(self.weight)

    def forward(self, hidden_states: Tensor, mode: str | None = None) -> Tensor:  # type: ignore[override]
        if isinstance(mode, Tensor):  # the base class has its residual in this place
            raise TypeError("mode: expected a str or None, got a tensor")
        shape = self.weight.shape
        return ops.rms_norm(hidden_states, shape, self.weight, self.eps, offset=self.offset, backend=self.backend)


class GemmaRMSNorm(RMSNorm):
    """Its weight starts as zeros, and it computes in fp32. `in_place` permits a write that it never needs."""

    def __init__(
        self,
        dim: int,
        eps: float = 1e-6,
        offset: float = 1.0,
        casting_mode: str = "gemma",
        init_fn: str = "zeros",
        in_place: bool = False,
    ) -> None:
        check_choice("casting_mode", casting_mode, ("gemma",))
        check_choice("init_fn", init_fn, ("zeros",))
        super().__init__(dim, eps, offset)

    def reset_parameters(self) -> None:
        torch.nn.init.zeros_(self.weight)


class _ConfiguredMLP(nn.GatedMLP):
    backend: str | None = None

    def __init__(self, config: Any, hidden_size: int | None = None, intermediate_size: int | None = None) -> None:
        hidden = config.hidden_size if hidden_size is None else hidden_size
        intermediate = config.intermediate_size if intermediate_size is None else intermediate_size
        has_bias = getattr(config, "mlp_bias", False)
        super().__init__(hidden, intermediate, activation=self._activation_of(config), bias=has_bias)
        self.config, self.hidden_size, self.intermediate_size = config, hidden, intermediate

    _activation_of: Callable[[Any], str]

    def forward(self, x: Tensor, use_torch_matmul: bool | None = None) -> Tensor:
        return run_gated_mlp(self, x, self.activation, self.backend)

    def update_fused_weights(self) -> None:
        """There is nothing to bring up to date: the kernel reads both projections' weights where they are."""


class PartiallyFusedSwiGLUMLP(_ConfiguredMLP):
    """`down_proj(silu(gate_proj(x)) * up_proj(x))`. A size that is None comes from `config`."""

    @staticmethod
    def _activation_of(config: Any) -> str:
        if config.hidden_act not in ("silu", "swish"):
            raise ValueError(f"config.hidden_act: expected 'silu' or 'swish', got {config.hidden_act!r}")
        return "silu"


class PartiallyFusedGEGLUMLP(_ConfiguredMLP):
    """`down_proj(gelu(gate_proj(x)) * up_proj(x))`. A size that is None comes from `config`."""

    @staticmethod
    def _activation_of(config: Any) -> str:
        name = getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", "")
        return "gelu_tanh" if "gelu_pytorch_tanh" in name or "gelu_new" in name else "gelu"

    @property
    def approximate(self) -> str:
        """As `torch.nn.functional.gelu` names it."""
        return "tanh" if self.activation == "gelu_tanh" else "none"

    @approximate.setter
    def approximate(self, name: str) -> None:
        if name not in GELUS:
            raise ValueError(f"approximate: expected 'none' or 'tanh', got {name!r}")
        self.activation = GELUS[name]


@spelling_of("rms_norm")
def get_rms_norm_module(model: str = "llama", *, backend: str | None = None) -> type[RMSNorm]:
    """The class that stands in for that model's norm. Only "gemma3" has one of its own."""
    return _subclass_on(backend, GemmaRMSNorm if model == "gemma3" else RMSNorm)


@spelling_of("gated_activation", "gated_linear")
def get_swiglu_module(*, backend: str | None = None) -> type[PartiallyFusedSwiGLUMLP]:
    """The class that stands in for a Llama-like MLP."""
    return _subclass_on(backend, PartiallyFusedSwiGLUMLP)


@spelling_of("gated_activation", "gated_linear")
def get_fused_swiglu_module(*, backend: str | None = None) -> type[PartiallyFusedSwiGLUMLP]:
    """The same class as `get_swiglu_module` gives, which is always fused."""
    return _subclass_on(backend, PartiallyFusedSwiGLUMLP)


@spelling_of("gated_activation")
def get_swiglu(*, backend: str | None = None) -> Callable[..., Tensor]:
    """The function `silu(a) * b`."""
    return with_backend(_swiglu, backend)


def _swiglu(a: Tensor, b: Tensor, *, backend: str | None = None) -> Tensor:
    return ops.gated_activation(a, b, backend=backend)


@functools.cache
def _subclass_on(backend: str | None, base: type[Module]) -> type[Module]:
    return base if backend is None else type(base.__name__, (base,), {"backend": backend})
