"""The parts of a model that can be swapped: which modules each covers, what rules one out, and how it is swapped."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from torch import nn

from tilegym.transformers import forwards
from tilegym.transformers.families import Family
from tilegym.transformers.forwards import Forward
from tilegym.transformers.layers import activation_name, activation_of, gated_norm
from tilegym.transformers.loss import forward_with_fused_loss, has_stock_loss
from tilegym.transformers.recurrences import mixer_with_our_recurrences
from tilegym.transformers.residuals import decoder_layer
from tilegym.transformers.rope import attention_with_our_rope


@dataclass(frozen=True)
class Part(ABC):
    name: str  # of its switch in `patch`; "residual" and "gated_norm" follow `rms_norm`
    kinds: tuple[str, ...]  # the ends of its modules' class names
    own_obstacle: Callable[[Family, nn.Module], str | None] | None = field(default=None, kw_only=True)

    def obstacle(self, family: Family, module: nn.Module) -> str | None:
        """Why swapping this module could change what it computes."""
        if not forwards.is_transformers_own(type(module).forward):
            return f"{type(module).__name__}.forward is not transformers' own"
        if forwards.is_foreign(module):
            return "other code has replaced its forward"
        return None if self.own_obstacle is None else self.own_obstacle(family, module)

    def obstacles(self, family: Family, model: nn.Module) -> dict[nn.Module, str | None]:
        modules = [] if self.name in family.lacks else family.modules(model, *self.kinds)
        return {module: self.obstacle(family, module) for module in modules}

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


@dataclass(frozen=True)
class ExpertsPart(RegistryPart):
    """A quantiser's experts read the same setting, and do not know our name for it."""

    def obstacles(self, family: Family, model: nn.Module) -> dict[nn.Module, str | None]:
        own = super().obstacles(family, model)
        foreign = [module for name, module in model.named_modules() if name.endswith(".experts") and module not in own]
        if not foreign:
            return own
        return dict.fromkeys([*own, *foreign], f"other code has replaced experts with {type(foreign[0]).__name__}")

    def is_swapped(self, module: nn.Module) -> bool:
        return hasattr(module, "config") and super().is_swapped(module)


@dataclass(frozen=True)
class GeneratePart(Part):
    """Swapped at `generate`. What rules out the fast loop can change, so each call asks anew."""

    def obstacle(self, family: Family, module: nn.Module) -> str | None:
        if family.stepless:
            return f"the step has no {family.stepless}"
        return "other code has replaced its generate" if generation().is_foreign(module) else None

    def swap(self, family: Family, modules: list[nn.Module]) -> None:
        for module in modules:
            generation().swap(module)

    def restore(self, module: nn.Module) -> None:
        generation().restore(module)

    def is_swapped(self, module: nn.Module) -> bool:
        return generation().is_swapped(module)


def _foreign_rope(family: Family, _: nn.Module) -> str | None:
    return _foreign_global(family, family.rotation[0])


def _foreign_recurrence(family: Family, module: nn.Module) -> str | None:
    if getattr(module, "activation", "silu") != "silu":
        return f"there is no kernel for a convolution with {module.activation}"
    return _foreign_global(family, *family.recurrences)


def _foreign_global(family: Family, *names: str) -> str | None:
    stock = vars(sys.modules[family.modeling])
    replaced = [name for name in names if not forwards.is_transformers_own(stock.get(name))]
    return f"other code has replaced {replaced[0]}" if replaced else None


def _other_gate(_: Family, module: nn.Module) -> str | None:
    return None if getattr(module, "activation", "silu") == "silu" else f"its gate is {module.activation}, not SiLU"


def _wants_attention_weights(_: Family, module: nn.Module) -> str | None:
    wanted = getattr(module.config, "output_attentions", False)
    return "config.output_attentions needs the eager attention" if wanted else None


def _unknown_activation(_: Family, module: nn.Module) -> str | None:
    return f"there is no kernel for {activation_name(module)}" if activation_of(module) is None else None


def _stock_norms(_: Family, module: Any) -> str | None:
    return None if forwards.is_swapped(module.input_layernorm) else "its norms are not ours"


def _own_loss(_: Family, module: nn.Module) -> str | None:
    return None if has_stock_loss(module) else "it has a loss_function of its own"


def _registries() -> ModuleType:
    from tilegym.transformers import registries  # imports transformers

    return registries


def generation() -> ModuleType:
    from tilegym.transformers.generation import entry  # imports transformers

    return entry


_HEADS = ("ForCausalLM", "ForConditionalGeneration")
_MIXERS = ("GatedDeltaNet", "ShortConv")

# In the order of swapping.
PARTS = (
    ForwardPart("rms_norm", ("RMSNorm",), lambda family: family.norm),
    ForwardPart("gated_norm", ("RMSNormGated",), lambda _: gated_norm, own_obstacle=_other_gate),
    ForwardPart("rope", ("Attention",), lambda _: attention_with_our_rope, own_obstacle=_foreign_rope),
    ForwardPart("mlp", ("MLP",), lambda family: family.mlp, own_obstacle=_unknown_activation),
    RegistryPart("attention", ("Attention",), "_attn_implementation", own_obstacle=_wants_attention_weights),
    ExpertsPart("moe", ("Experts",), "_experts_implementation", own_obstacle=_unknown_activation),
    ForwardPart("recurrence", _MIXERS, lambda _: mixer_with_our_recurrences, own_obstacle=_foreign_recurrence),
    ForwardPart("residual", ("DecoderLayer",), lambda _: decoder_layer, own_obstacle=_stock_norms),
    ForwardPart("fused_loss", _HEADS, lambda _: forward_with_fused_loss, own_obstacle=_own_loss),
    GeneratePart("fast_generate", _HEADS),
)
