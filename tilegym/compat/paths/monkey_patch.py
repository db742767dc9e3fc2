"""`apply_tilegym_kernel_to_<family>`: `patch` as NVIDIA's TileGym spells it.

With `model=` it patches that model. Without, it patches every model of the family that is built from then on, until it
is called again; with every switch off, that ends it. `use_cutile=True` also calls `set_backend("cutile")`.
Programs written for it expect logits, so the loss is not fused.
"""

import importlib
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from inspect import Parameter
from typing import Any

from tilegym.backend import set_backend
from tilegym.logger import get_logger
from tilegym.ops._checks import check_flag
from tilegym.transformers.families import FAMILIES, family_of
from tilegym.transformers.family import Family
from tilegym.transformers.patching import check_transformers_version, patch, set_parts

__all__ = [
    "MODEL_TYPE_TO_APPLY_TILEGYM_FN",
    "apply_tilegym_kernel_to_deepseek_v2",
    "apply_tilegym_kernel_to_gemma",
    "apply_tilegym_kernel_to_gemma2",
    "apply_tilegym_kernel_to_gemma3",
    "apply_tilegym_kernel_to_gemma4",
    "apply_tilegym_kernel_to_gpt_oss",
    "apply_tilegym_kernel_to_lfm2_moe",
    "apply_tilegym_kernel_to_llama",
    "apply_tilegym_kernel_to_mistral",
    "apply_tilegym_kernel_to_mixtral",
    "apply_tilegym_kernel_to_olmo3",
    "apply_tilegym_kernel_to_olmoe",
    "apply_tilegym_kernel_to_phi3",
    "apply_tilegym_kernel_to_qwen2",
    "apply_tilegym_kernel_to_qwen2_moe",
    "apply_tilegym_kernel_to_qwen3",
    "apply_tilegym_kernel_to_qwen3_moe",
]

MODEL_TYPE_TO_APPLY_TILEGYM_FN: dict[str, Callable[..., None]] = {}

# NVIDIA's names for the switches of `patch`.
_SWITCHES = {
    "rope": "rope",
    "rms_norm": "rms_norm",
    "swiglu": "mlp",
    "mlp": "mlp",
    "attn": "attention",
    "moe": "moe",
    "gated_delta_rule": "recurrence",
    "conv": "recurrence",
}


def _spelling(name: str, positions: str, *, also: tuple[str, ...] = (), off: str = "") -> Callable[..., None]:
    """`positions` are its parameters after the two that all have. Left out of them, `moe` follows the MLP's switch."""
    defaults = dict.fromkeys(["rope", "rms_norm", *positions.split()], True) | {"use_cutile": False}
    changes = {"model": None, off: False}
    parameters = [
        *(
            Parameter(key, Parameter.POSITIONAL_OR_KEYWORD, default=changes.get(key, on))
            for key, on in defaults.items()
        ),
        *(Parameter(key, Parameter.KEYWORD_ONLY, default=None) for key in ("model", "moe") if key not in defaults),
    ]
    signature, families = inspect.Signature(parameters), [FAMILIES[each] for each in (name, *also)]

    def apply(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        model, use_cutile = given.pop("model"), given.pop("use_cutile")
        if "moe" not in defaults and given["moe"] is None:
            given["moe"] = given.get("swiglu", given.get("mlp"))
        for key, value in given.items():
            check_flag(key, value)
        switches = dict.fromkeys(_SWITCHES.values(), False) | {_SWITCHES[key]: value for key, value in given.items()}
        switches["fast_generate"] = switches["quantized"] = any(switches.values())
        if model is not None and family_of(model) not in families:
            raise ValueError(f"model: expected a {name} model, got a {family_of(model).name} one")
        if use_cutile:
            set_backend("cutile")
        if model is not None:
            patch(model, **switches, fused_loss=False)
        for family in families if model is None else ():
            _patch_from_now_on(family, switches)

    apply.__name__ = apply.__qualname__ = f"apply_tilegym_kernel_to_{name}"
    apply.__doc__ = f"Patch `model`, or else every {' or '.join((name, *also))} model that is built from now on."
    vars(apply)["__signature__"] = signature
    MODEL_TYPE_TO_APPLY_TILEGYM_FN.update({key: apply for key, family in FAMILIES.items() if family in families})
    return apply


def _apply_tilegym_kernel(model_type: str, **keywords: Any) -> None:
    """The same by `config.model_type`. It takes any family's switches, and skips those of parts that it lacks."""
    apply = MODEL_TYPE_TO_APPLY_TILEGYM_FN.get(model_type)
    if apply is None:
        get_logger().warning("no model is patched: %r is none of %s", model_type, ", ".join(FAMILIES))
        return
    own = {_SWITCHES[key]: key for key in inspect.signature(apply).parameters if key in _SWITCHES}
    switches = {own[_SWITCHES[key]]: value for key, value in keywords.items() if _SWITCHES.get(key) in own}
    apply(**switches, **{key: value for key, value in keywords.items() if key not in _SWITCHES})


def _patch_from_now_on(family: Family, switches: dict[str, bool]) -> None:
    check_transformers_version()
    base = getattr(importlib.import_module(family.modeling), f"{family.prefix}PreTrainedModel")
    is_loading = ContextVar("is_loading", default=False)

    def post_init(self: Any) -> None:
        super(base, self).post_init()
        if not is_loading.get():  # a quantiser has yet to replace modules
            set_parts(self, family, switches)

    def from_pretrained(cls: Any, *args: Any, **kwargs: Any) -> Any:
        token = is_loading.set(True)
        try:
            loaded = super(base, cls).from_pretrained(*args, **kwargs)  # ends by installing kernels from the Hub
        finally:
            is_loading.reset(token)
        set_parts(loaded[0] if isinstance(loaded, tuple) else loaded, family, switches)
        return loaded

    base.post_init, base.from_pretrained = post_init, classmethod(from_pretrained)
    if not any(switches.values()):
        del base.post_init, base.from_pretrained


apply_tilegym_kernel_to_deepseek_v2 = _spelling("deepseek_v2", "swiglu attn moe model")
apply_tilegym_kernel_to_gemma = _spelling("gemma", "mlp attn model")
apply_tilegym_kernel_to_gemma2 = _spelling("gemma2", "mlp attn model")
apply_tilegym_kernel_to_gemma3 = _spelling("gemma3", "mlp attn model")
apply_tilegym_kernel_to_gemma4 = _spelling("gemma4", "mlp attn model")
apply_tilegym_kernel_to_gpt_oss = _spelling("gpt_oss", "swiglu attn", off="swiglu")
apply_tilegym_kernel_to_lfm2_moe = _spelling("lfm2_moe", "attn moe swiglu conv model")
apply_tilegym_kernel_to_llama = _spelling("llama", "swiglu attn model")
apply_tilegym_kernel_to_mistral = _spelling("mistral", "swiglu attn model")
apply_tilegym_kernel_to_mixtral = _spelling("mixtral", "swiglu attn model")
apply_tilegym_kernel_to_olmo3 = _spelling("olmo3", "swiglu attn model")
apply_tilegym_kernel_to_olmoe = _spelling("olmoe", "attn moe model")
apply_tilegym_kernel_to_phi3 = _spelling("phi3", "swiglu attn model")
apply_tilegym_kernel_to_qwen2 = _spelling("qwen2", "swiglu attn model")
apply_tilegym_kernel_to_qwen2_moe = _spelling("qwen2_moe", "swiglu attn model")
apply_tilegym_kernel_to_qwen3 = _spelling("qwen3", "swiglu attn gated_delta_rule model", also=("qwen3_5",))
apply_tilegym_kernel_to_qwen3_moe = _spelling("qwen3_moe", "swiglu attn model")
