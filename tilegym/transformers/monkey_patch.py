"""`apply_tilegym_kernel_to_<family>`: `patch` as NVIDIA's TileGym spells it.

With `model=` it patches that model. Without, it patches every model of the family that is built from then on, until it
is called again; with every switch off, that ends it. `use_cutile=True` also calls `set_backend("cutile")`.
Programs written for it expect logits, so the loss is not fused.
"""

import importlib
from collections.abc import Callable
from typing import Any

from torch import nn

from tilegym.backend import set_backend
from tilegym.ops._checks import check_flag
from tilegym.transformers.families import FAMILIES, Family, family_of
from tilegym.transformers.patching import check_transformers_version, patch, set_parts

__all__ = [
    "MODEL_TYPE_TO_APPLY_TILEGYM_FN",
    "apply_tilegym_kernel_to_gemma",
    "apply_tilegym_kernel_to_gemma2",
    "apply_tilegym_kernel_to_gemma3",
    "apply_tilegym_kernel_to_llama",
    "apply_tilegym_kernel_to_mistral",
    "apply_tilegym_kernel_to_qwen2",
    "apply_tilegym_kernel_to_qwen2_moe",
    "apply_tilegym_kernel_to_qwen3",
    "apply_tilegym_kernel_to_qwen3_moe",
]

MODEL_TYPE_TO_APPLY_TILEGYM_FN: dict[str, Callable[..., None]] = {}


def _with_swiglu_switch(name: str) -> Callable[..., None]:
    def apply(
        rope: bool = True,
        rms_norm: bool = True,
        swiglu: bool = True,
        attn: bool = True,
        model: nn.Module | None = None,
        use_cutile: bool = False,
        *,
        moe: bool | None = None,
    ) -> None:
        moe = swiglu if moe is None else moe
        _apply(FAMILIES[name], model, use_cutile, rope=rope, rms_norm=rms_norm, mlp=swiglu, attention=attn, moe=moe)

    return _publish(name, apply)


def _with_mlp_switch(name: str) -> Callable[..., None]:
    def apply(
        rope: bool = True,
        rms_norm: bool = True,
        mlp: bool = True,
        attn: bool = True,
        model: nn.Module | None = None,
        use_cutile: bool = False,
    ) -> None:
        _apply(FAMILIES[name], model, use_cutile, rope=rope, rms_norm=rms_norm, mlp=mlp, attention=attn)

    return _publish(name, apply)


def _publish(name: str, function: Callable[..., None]) -> Callable[..., None]:
    function.__name__ = function.__qualname__ = f"apply_tilegym_kernel_to_{name}"
    function.__doc__ = f"Patch `model`, or else every {name} model that is built from now on."
    MODEL_TYPE_TO_APPLY_TILEGYM_FN[name] = function
    return function


def _apply(family: Family, model: nn.Module | None, use_cutile: bool, **switches: bool) -> None:
    for name, value in switches.items():
        check_flag(name, value)
    switches["fast_generate"] = any(switches.values())
    if model is not None and family_of(model) is not family:
        raise ValueError(f"model: expected a {family.name} model, got a {family_of(model).name} one")
    if use_cutile:
        set_backend("cutile")
    if model is not None:
        patch(model, **switches, fused_loss=False)
        return
    check_transformers_version()
    base = getattr(importlib.import_module(family.modeling), f"{family.prefix}PreTrainedModel")

    def post_init(self: Any) -> None:
        super(base, self).post_init()
        set_parts(self, family, switches)

    def from_pretrained(cls: Any, *args: Any, **kwargs: Any) -> Any:
        loaded = super(base, cls).from_pretrained(*args, **kwargs)  # ends by installing kernels from the Hub
        set_parts(loaded[0] if isinstance(loaded, tuple) else loaded, family, switches)
        return loaded

    base.post_init, base.from_pretrained = post_init, classmethod(from_pretrained)
    if not any(switches.values()):
        del base.post_init, base.from_pretrained


apply_tilegym_kernel_to_gemma = _with_mlp_switch("gemma")
apply_tilegym_kernel_to_gemma2 = _with_mlp_switch("gemma2")
apply_tilegym_kernel_to_gemma3 = _with_mlp_switch("gemma3")
apply_tilegym_kernel_to_llama = _with_swiglu_switch("llama")
apply_tilegym_kernel_to_mistral = _with_swiglu_switch("mistral")
apply_tilegym_kernel_to_qwen2 = _with_swiglu_switch("qwen2")
apply_tilegym_kernel_to_qwen2_moe = _with_swiglu_switch("qwen2_moe")
apply_tilegym_kernel_to_qwen3 = _with_swiglu_switch("qwen3")
apply_tilegym_kernel_to_qwen3_moe = _with_swiglu_switch("qwen3_moe")
