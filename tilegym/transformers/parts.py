"""The parts of a model that can be swapped: which modules each covers, what rules one out, and how it is swapped."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

from torch import nn

from tilegym.transformers import forwards
from tilegym.transformers.families import Family
from tilegym.transformers.layers import Forward, activation_of, gated_mlp
from tilegym.transformers.rope import attention_with_our_rope


@dataclass(frozen=True)
class Part(ABC):
    name: str  # of its switch in `patch`
    kind: str  # the end of its modules' class name

    def obstacle(self, family: Family, module: nn.Module) -> str | None:
        """Why swapping this module could change what it computes."""
        stock = family.stock_class(module, self.kind)
        if stock is None or type(module).forward is not stock.forward:
            return f"{type(module).__name__} overrides forward"
        if forwards.is_foreign(module):
            return "other code has replaced its forward"
        if hasattr(module, "act_fn") and activation_of(module) is None:
            return f"there is no kernel for {type(module.act_fn).__name__}"
        return None

    def obstacles(self, family: Family, model: nn.Module) -> dict[nn.Module, str | None]:
        return {module: self.obstacle(family, module) for module in family.modules(model, self.kind)}

    @abstractmethod
    def swap(self, family: Family, modules: list[nn.Module]) -> None: ...

    @abstractmethod
    def restore(self, module: nn.Module) -> None: ...

    @abstractmethod
    def is_swapped(self, module: nn.Module) -> bool: ...


@dataclass(frozen=True)
class ForwardPart(Part):
    """Swapped module by module."""

    replacement: Callable[[Family], Forward]

    def swap(self, family: Family, modules: list[nn.Module]) -> None:
        for module in modules:
            forwards.swap(module, self.replacement(family))

    def restore(self, module: nn.Module) -> None:
        forwards.restore(module)

    def is_swapped(self, module: nn.Module) -> bool:
        return forwards.is_swapped(module)


@dataclass(frozen=True)
class RegistryPart(Part):
    """Swapped by a setting on the config, and so in all layers or in none."""

    setting: str

    def obstacles(self, family: Family, model: nn.Module) -> dict[nn.Module, str | None]:
        each = super().obstacles(family, model)
        return dict.fromkeys(each, next(filter(None, each.values()), None))

    def swap(self, family: Family, modules: list[nn.Module]) -> None:
        _registries().select(modules, self.setting)

    def restore(self, module: nn.Module) -> None:
        _registries().restore(module, self.setting)

    def is_swapped(self, module: nn.Module) -> bool:
        return _registries().is_selected(module, self.setting)


def _registries() -> ModuleType:
    from tilegym.transformers import registries  # imports transformers

    return registries


PARTS = (
    ForwardPart("rms_norm", "RMSNorm", lambda family: family.norm),
    ForwardPart("rope", "Attention", lambda _: attention_with_our_rope),
    ForwardPart("mlp", "MLP", lambda _: gated_mlp),
    RegistryPart("attention", "Attention", "_attn_implementation"),
    RegistryPart("moe", "Experts", "_experts_implementation"),
)
