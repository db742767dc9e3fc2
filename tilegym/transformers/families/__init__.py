"""The model families that we know, a file each. `family.py` has what they share."""

from torch import nn

from tilegym._modules import import_all_in
from tilegym.transformers.family import AroundText, Family
from tilegym.transformers.rebinding import replace_globals

FAMILIES: dict[str, Family] = {}  # by `config.model_type`
_BY_MODULE: dict[str, Family] = {}

for _module in import_all_in(__name__):
    _family = FAMILIES[_module.FAMILY.name] = _module.FAMILY
    if not isinstance(_family, AroundText):
        _BY_MODULE[_family.modeling] = _family
    if _family.is_multimodal:
        FAMILIES[f"{_family.name}_text"] = _family
    replace_globals("rope", dict([_family.rotation]), _family.modeling)
    replace_globals("recurrence", _family.recurrences, _family.modeling)


def family_of(model: nn.Module) -> Family:
    """The family of a transformers model, or of the one inside a wrapper such as PEFT's or DDP."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    configs = (getattr(module, "config", None) for module in modules)
    config = next((config for config in configs if getattr(config, "model_type", None)), None)
    model_type = getattr(config, "model_type", None)
    if model_type is None:
        raise TypeError(f"model: expected a transformers model, got {type(model).__name__}")
    family = FAMILIES[model_type].for_config(config) if model_type in FAMILIES else None
    if family is not None and any(family.has(module, "Attention") for module in model.modules()):
        return family
    for module in model.modules():  # a language model within another, or under a config of the user's own
        for kind in type(module).__mro__:
            if (family := _BY_MODULE.get(kind.__module__)) and family.has(module, "Attention"):
                return family
    from tilegym.transformers.inferred import infer_family  # imports transformers

    if (family := infer_family(model)) is None:
        raise ValueError(f"model: {model_type!r} is not supported, as it has no decoder-only language model")
    return family
