"""The parts of a model that can be swapped: which modules each covers, what rules one out, and how it is swapped."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from tilegym._originals import replaced_globals
from tilegym.transformers import attention, experts, forwards, methods, tower_attention
from tilegym.transformers.batching import manager as batching
from tilegym.transformers.decoders import decoder_forward, masks_for_generate
from tilegym.transformers.family import HEADS, RECURRENT_MIXERS, Family
from tilegym.transformers.forwards import Forward
from tilegym.transformers.generation import entry as generation
from tilegym.transformers.layers import activation_name, activation_of, gated_norm
from tilegym.transformers.loss import forward_with_fused_loss, has_stock_loss
from tilegym.transformers.quantizers import libraries, swapping, unpacking
from tilegym.transformers.recurrences import mixer_with_our_recurrences
from tilegym.transformers.residuals import decoder_layer

_STATIC_MASKS = "create_masks_for_generate"
_REFUTED = "_tilegym_refuted"  # on a module: by part, what the self-check has against it


@dataclass(frozen=True)
class Part(ABC):
    name: str  # of its switch in `patch`, unless it `follows` another's
    kinds: tuple[str, ...]  # the ends of its modules' class names
    own_obstacle: Callable[[Family, nn.Module], str | None] | None = field(default=None, kw_only=True)
    follows: str | None = field(default=None, kw_only=True)

    def obstacle(self, family: Family, module: nn.Module) -> str | None:
        """Why swapping this module could change what it computes."""
        reason = forwards.obstacle(module) or family.obstacle(self.name, module)
        return reason or (None if self.own_obstacle is None else self.own_obstacle(family, module))

    def modules(self, family: Family, model: nn.Module) -> list[nn.Module]:
        return family.modules(model, *self.kinds)

    def obstacles(self, family: Family, model: nn.Module) -> dict[nn.Module, str | None]:
        modules = [] if self.name in family.lacks else self.modules(family, model)
        if self.name in family.doubts:
            return dict.fromkeys(modules, family.doubts[self.name])
        return {x: self.obstacle(family, x) or vars(x).get(_REFUTED, {}).get(self.name) for x in modules}

    @abstractmethod
    def swap(self, family: Family, module: nn.Module) -> None: ...

    @abstractmethod
    def restore(self, module: nn.Module) -> None: ...

    @abstractmethod
    def is_swapped(self, module: nn.Module) -> bool: ...


@dataclass(frozen=True)
class ForwardPart(Part):
    replacement: Callable[[Family], Forward]

    def swap(self, family: Family, module: nn.Module) -> None:
        forwards.swap(module, self.replacement(family))

    def restore(self, module: nn.Module) -> None:
        forwards.restore(module)

    def is_swapped(self, module: nn.Module) -> bool:
        return forwards.is_swapped(module)


@dataclass(frozen=True)
class MarkedPart(ForwardPart):
    """It notes on the module what the config had chosen, and steps aside if another choice is made later."""

    mark: str
    choice: Callable[[Any], object]

    def obstacle(self, family: Family, module: nn.Module) -> str | None:
        if self.mark in vars(module) and vars(module)[self.mark] != self.choice(module):
            return f"{self.choice(module)!r} has been chosen in its place"
        return super().obstacle(family, module)

    def swap(self, family: Family, module: nn.Module) -> None:
        vars(module)[self.mark] = self.choice(module)
        super().swap(family, module)

    def restore(self, module: nn.Module) -> None:
        vars(module).pop(self.mark, None)
        super().restore(module)

    def is_swapped(self, module: nn.Module) -> bool:
        return (
            self.mark in vars(module) and vars(module)[self.mark] == self.choice(module) and super().is_swapped(module)
        )


@dataclass(frozen=True)
class RopePart(MarkedPart):
    def swap(self, family: Family, module: nn.Module) -> None:
        if family.joins_projections:
            vars(module)[attention.JOINS] = True
        super().swap(family, module)

    def restore(self, module: nn.Module) -> None:
        vars(module).pop(attention.JOINS, None)
        vars(module).pop(attention.PLAIN, None)
        super().restore(module)


@dataclass(frozen=True)
class ExpertsPart(MarkedPart):
    """Other code may put experts of its own in their place. An adapter only wraps them."""

    def obstacle(self, family: Family, module: nn.Module) -> str | None:
        return "its weights are quantised" if libraries.library_of(module) else super().obstacle(family, module)

    def obstacles(self, family: Family, model: nn.Module) -> dict[nn.Module, str | None]:
        own = super().obstacles(family, model)
        places = (module for name, module in model.named_modules() if name.endswith(".experts"))
        foreign = [
            module for module in places if not (family.modules(module, *self.kinds) or libraries.library_of(module))
        ]
        if not foreign or (family.is_inferred and not own):
            return own
        return dict.fromkeys([*own, *foreign], f"other code has replaced experts with {type(foreign[0]).__name__}")


@dataclass(frozen=True)
class TowerPart(MarkedPart):
    """Other families' towers have classes of the same name."""

    def modules(self, family: Family, model: nn.Module) -> list[nn.Module]:
        return super().modules(family, model) if family.has_packed_tower else []


@dataclass(frozen=True)
class MasksPart(MarkedPart):
    """A decoder builds its masks in its `forward`. For a static cache, the head above it does."""

    def obstacle(self, family: Family, module: nn.Module) -> str | None:
        if not family.has(module, *HEADS):
            return super().obstacle(family, module)
        own = vars(module).get(_STATIC_MASKS)
        return None if own is None or methods.is_ours(own) else f"other code has replaced {_STATIC_MASKS}"

    def swap(self, family: Family, module: nn.Module) -> None:
        if family.has(module, *HEADS):
            methods.attach(module, _STATIC_MASKS, masks_for_generate)
        else:
            super().swap(family, module)

    def restore(self, module: nn.Module) -> None:
        methods.detach(module, _STATIC_MASKS)
        super().restore(module)

    def is_swapped(self, module: nn.Module) -> bool:
        return methods.is_ours(vars(module).get(_STATIC_MASKS)) or super().is_swapped(module)


@dataclass(frozen=True)
class GeneratePart(Part):
    """Swapped at `generate` and `init_continuous_batching`. Each call asks anew what rules out the engine."""

    def obstacle(self, family: Family, module: nn.Module) -> str | None:
        return "other code has replaced its generate" if generation.is_foreign(module) else None

    def swap(self, family: Family, module: nn.Module) -> None:
        generation.swap(module)
        batching.swap(module)

    def restore(self, module: nn.Module) -> None:
        batching.restore(module)
        generation.restore(module)

    def is_swapped(self, module: nn.Module) -> bool:
        return generation.is_swapped(module)


@dataclass(frozen=True)
class QuantizedPart(Part):
    """Linear layers and experts that a library has quantised, in any family."""

    def modules(self, family: Family, model: nn.Module) -> list[nn.Module]:
        return [module for module in model.modules() if libraries.library_of(module) or swapping.is_swapped(module)]

    def obstacle(self, family: Family, module: nn.Module) -> str | None:
        return swapping.obstacle(module)

    def swap(self, family: Family, module: nn.Module) -> None:
        swapping.swap(module)

    def restore(self, module: nn.Module) -> None:
        swapping.restore(module)

    def is_swapped(self, module: nn.Module) -> bool:
        return swapping.is_swapped(module)


def _foreign_rope(family: Family, module: nn.Module) -> str | None:
    name = family.rotation[0]
    return f"other code has replaced {name}" if name in replaced_globals(type(module)) else None


def _foreign_recurrence(family: Family, module: nn.Module) -> str | None:
    if getattr(module, "activation", "silu") != "silu":
        return f"there is no kernel for a convolution with {module.activation}"
    replaced = [name for name in replaced_globals(type(module)) if name in family.recurrences]
    return f"other code has replaced {replaced[0]}" if replaced else None


def _other_gate(_: Family, module: nn.Module) -> str | None:
    return None if getattr(module, "activation", "silu") == "silu" else f"its gate is {module.activation}, not SiLU"


def _unknown_activation(_: Family, module: nn.Module) -> str | None:
    return f"there is no kernel for {activation_name(module)}" if activation_of(module) is None else None


def _stock_norms(_: Family, module: Any) -> str | None:
    return None if forwards.is_swapped(getattr(module, "input_layernorm", module)) else "its norms are not ours"


def _own_loss(_: Family, module: nn.Module) -> str | None:
    return None if has_stock_loss(module) else "it has a loss_function of its own"


def _chosen_attention(module: Any) -> str | None:
    return module.config._attn_implementation


_ATTENTION = (attention.ATTENTION, _chosen_attention)

# In the order of swapping.
PARTS = (
    QuantizedPart("quantized", ()),
    ForwardPart("rms_norm", ("RMSNorm",), lambda family: family.norm),
    ForwardPart("gated_norm", ("RMSNormGated",), lambda _: gated_norm, own_obstacle=_other_gate, follows="rms_norm"),
    RopePart(
        "rope",
        ("Attention",),
        lambda _: attention.attention_forward,
        attention.ROPE,
        lambda _: True,
        own_obstacle=_foreign_rope,
    ),
    ForwardPart("mlp", ("MLP",), lambda family: family.mlp, own_obstacle=_unknown_activation),
    MarkedPart(
        "attention",
        ("Attention",),
        lambda _: attention.attention_forward,
        *_ATTENTION,
        own_obstacle=lambda _, module: attention.obstacle(module),
    ),
    TowerPart(
        "vision_attention",
        ("VisionAttention",),
        lambda _: tower_attention.attention_forward,
        *_ATTENTION,
        own_obstacle=lambda _, module: attention.obstacle(module),
        follows="attention",
    ),
    MasksPart("masks", ("Model", *HEADS), lambda _: decoder_forward, *_ATTENTION, follows="attention"),
    ExpertsPart(
        "moe",
        ("Experts",),
        lambda _: experts.experts_forward,
        experts.EXPERTS,
        experts.implementation_of,
        own_obstacle=lambda _, module: experts.obstacle(module),
    ),
    ForwardPart("recurrence", RECURRENT_MIXERS, lambda _: mixer_with_our_recurrences, own_obstacle=_foreign_recurrence),
    ForwardPart("residual", ("DecoderLayer",), lambda _: decoder_layer, own_obstacle=_stock_norms, follows="rms_norm"),
    ForwardPart("fused_loss", HEADS, lambda _: forward_with_fused_loss, own_obstacle=_own_loss),
    GeneratePart("fast_generate", HEADS),
)


def check_any_can_be_swapped(model: nn.Module, family: Family, refuted: Mapping[str, str]) -> None:
    reasons: dict[str, None] = {}
    for part in (part for part in PARTS if part.follows is None):
        for obstacle in part.obstacles(family, model).values():
            if obstacle is None and part.name not in refuted:
                return
            reasons[obstacle or refuted[part.name]] = None
    causes = "; ".join(reasons) or "it has no layer that we know"
    raise ValueError(f"model: nothing in this {family.name!r} can be swapped: {causes}")


def swap_parts(model: nn.Module, family: Family, names: Collection[str], refuted: Mapping[str, str]) -> None:
    for part in (part for part in PARTS if part.name in names):
        for module, obstacle in part.obstacles(family, model).items():
            if part.name in refuted:
                vars(module).setdefault(_REFUTED, {})[part.name] = refuted[part.name]
            elif obstacle is None:
                part.swap(family, module)
    # The engine reads attention in the same way, so its self-check stands for this too.
    if family.has_plain_attention and "rope" in names and "fast_generate" not in refuted:
        for module in family.modules(model, "Attention"):
            vars(module)[attention.PLAIN] = ("q_norm", "k_norm") if family.norms_heads else ()
    unpacking.hold(model)


def restore_parts(model: nn.Module, family: Family) -> None:
    unpacking.release(model)
    for part in PARTS:
        for module in part.modules(family, model):
            vars(module).pop(_REFUTED, None)
            part.restore(module)
