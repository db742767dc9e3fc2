"""Attention and experts are chosen by a name on the model's config. Importing this registers ours."""

from dataclasses import dataclass
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface

from tilegym.transformers.attention import attention
from tilegym.transformers.layers import experts
from tilegym.transformers.masks import build_mask

NAME = "tilegym"

AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, build_mask)
ExpertsInterface.register(NAME, experts)


@dataclass(frozen=True)
class _Previous:
    """What to go back to. Being defined here, it also makes loading a pickled model register our name."""

    name: str | None


def select(modules: list[Any], setting: str) -> None:
    for module in modules:  # first, as they share a config
        module._tilegym_previous = _Previous(getattr(module.config, setting))
    for module in modules:
        setattr(module.config, setting, NAME)


def restore(module: Any, setting: str) -> None:
    previous = vars(module).pop("_tilegym_previous", None)
    if is_selected(module, setting):
        # A model built from a patched model's config has never had another implementation.
        setattr(module.config, setting, "eager" if previous is None or previous.name == NAME else previous.name)


def is_selected(module: Any, setting: str) -> bool:
    return getattr(module.config, setting) == NAME
