"""The model families that can be patched, a file each. `family.py` has what they share."""

from torch import nn

from tilegym._modules import import_all_in
from tilegym.transformers.family import Family
from tilegym.transformers.rebinding import replace_globals

FAMILIES: dict[str, Family] = {}  # by `config.model_type`

for _module in import_all_in(__name__):
    _family = FAMILIES[_module.FAMILY.name] = _module.FAMILY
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
    if model_type not in FAMILIES:
        raise ValueError(f"model: the family {model_type!r} is not supported; expected one of {', '.join(FAMILIES)}")
    family = FAMILIES[model_type].for_config(config)
    if not any(family.has(module, "Attention") for module in model.modules()):
        raise ValueError(f"model: expected the classes of {family.modeling}, but its layers come from other code")
    return family
