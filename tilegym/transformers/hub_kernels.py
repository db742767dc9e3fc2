"""Newer transformers gives a loaded model kernels from the Hub, and gives them anew on `train()` and `eval()`.

That would overwrite our `forward` methods, so they are switched off while a model is patched.
"""

from typing import Any

from torch import nn


def suspend(model: nn.Module) -> None:
    module: Any
    for module in model.modules():
        if vars(module).get("_use_kernels") and hasattr(module, "reset_kernels"):
            module._tilegym_had_hub_kernels = module.reset_kernels()


def resume(model: nn.Module) -> None:
    module: Any
    for module in model.modules():
        if vars(module).pop("_tilegym_had_hub_kernels", False):
            module.set_use_kernels(True)
