"""Checking that a checkpoint filled our packed experts."""

from torch import nn


def check_filled(model: nn.Module, kind: type[nn.Module], remedy: str) -> None:
    """transformers only warns of a tensor that it did not find, and would leave junk in it."""
    for name, module in model.named_modules():
        for key, x in module.named_parameters() if isinstance(module, kind) else ():
            if not (x.is_meta or getattr(x, "_is_hf_initialized", False)):  # one that stays on disk has no mark
                raise ValueError(f"the checkpoint has nothing for {name}.{key}; {remedy}")
