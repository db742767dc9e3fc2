"""The `forward` of the module that holds the layers. It finds packed documents, and builds our compact masks."""

import functools
import inspect
from typing import Any

from transformers import masking_utils

from tilegym.backend.tracing import run_while_tracing
from tilegym.transformers import attention, forwards, masks
from tilegym.transformers.documents import SEARCHED, documents_keywords
from tilegym.transformers.rebinding import forward_on_our_globals

_RECURRENT_LAYERS = {"linear_attention": "linear_attn", "conv": "conv"}  # by type of layer, the name of its mixer


def decoder_forward(decoder: Any, *args: Any, **kwargs: Any) -> Any:
    kind, text = type(decoder), _text_decoder(decoder)
    if attention.is_paged(kwargs) or not attention.is_still_chosen(text):
        return kind.forward(decoder, *args, **kwargs)
    if decoder is text and text.config._attn_implementation not in masks.MASKS_SAY_ALL:
        kwargs[SEARCHED] = True  # or each layer would wait for the device to look again
    call = dict(zip(_parameters(kind), args, strict=False)) | kwargs
    is_recurrent = any(name in _RECURRENT_LAYERS for name in getattr(text.config, "layer_types", None) or ())
    forward = forward_on_our_globals(kind, "masks") if takes_our_masks(decoder) else kind.forward
    return forward(decoder, *args, **kwargs | documents_keywords(text, call, is_recurrent))


def masks_for_generate(model: Any, config: Any, **kwargs: Any) -> Any:
    """With a static cache, `generate` builds the masks before it calls the model."""
    create = getattr(type(model), "create_masks_for_generate", masking_utils.create_masks_for_generate)
    is_ours = takes_our_masks(model.model)
    return create(config=masks.MaskConfig(config, is_plain=False) if is_ours else config, **kwargs)


def takes_our_masks(decoder: Any) -> bool:
    """Only our attention can read them, so none may reach other code, in a layer's place or in a hook."""
    checked_kind = None
    for layer in getattr(_text_decoder(decoder), "layers", [None]):
        module = getattr(layer, "self_attn", None)  # wrappers for compiling and checkpointing hand this on
        if module is None:
            if not any(hasattr(layer, name) for name in _RECURRENT_LAYERS.values()):
                return False
            continue
        if _has_a_keyword_hook(layer) or ("self_attn" in layer._modules and forwards.obstacle(layer)):
            return False
        if not attention.is_still_chosen(module) or forwards.is_foreign(module) or _has_a_keyword_hook(module):
            return False
        if type(module) is not checked_kind:
            checked_kind = type(module)
            if not forwards.has_checked_code(module) or attention.obstacle(module):
                return False
    return True


def _has_a_keyword_hook(module: Any) -> bool:
    """Such a hook may read or edit the mask. torch's own, as FSDP has them, do not."""
    for key in module._forward_pre_hooks_with_kwargs:
        if not str(getattr(module._forward_pre_hooks[key], "__module__", "")).startswith("torch."):
            return True
    return False


def _text_decoder(decoder: Any) -> Any:
    return decoder._modules.get("language_model", decoder)


@run_while_tracing
def _parameters(kind: Any) -> tuple[str, ...]:
    return _parameters_of(kind.forward)


@functools.cache
def _parameters_of(forward: Any) -> tuple[str, ...]:
    code = inspect.unwrap(forward).__code__
    return code.co_varnames[1 : code.co_argcount]
