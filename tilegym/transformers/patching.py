"""`patch` and `unpatch`."""

import importlib.metadata
from collections.abc import Mapping
from typing import TypeVar

from torch import nn
from torch.torch_version import TorchVersion

from tilegym.ops._checks import check_flag
from tilegym.transformers import hub_kernels
from tilegym.transformers.families import family_of
from tilegym.transformers.family import Family

Model = TypeVar("Model", bound=nn.Module)

OLDEST_TRANSFORMERS = "5.17"


def patch(
    model: Model,
    *,
    rms_norm: bool = True,
    rope: bool = True,
    mlp: bool = True,
    attention: bool = True,
    moe: bool = True,
    recurrence: bool = True,
    quantized: bool = True,
    fused_loss: bool = True,
    fast_generate: bool = True,
) -> Model:
    """Run this model's layers on `tilegym.ops`, in place. A second call replaces the first.

    No weight is copied or renamed, and no other model changes. `report` says what was swapped.

    Args:
        model: a transformers model, or a wrapper of one such as PEFT's or DDP; on any device and in any float dtype.
        rms_norm, rope, mlp, attention, moe, recurrence: whether to swap those layers.
        quantized: multiply by a quantised checkpoint's layers and experts as they are stored.
        fused_loss: fuse the head with the loss. A training call with labels then returns no logits.
        fast_generate: with all the layers' switches, `generate` and `generate_batch` run on fused kernels, a paged
            cache and CUDA graphs.

    Returns:
        The same model.

    Raises:
        ValueError: if nothing in the model can be swapped. It is then as it was.
        TypeError: it is no transformers model, or a switch is no bool.
        ValueError: nothing in the model can be swapped. It is then as it was.
        ImportError: transformers is too old.

    Example:
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> config = LlamaConfig(vocab_size=99, hidden_size=64, intermediate_size=128, num_hidden_layers=1)
        >>> model = tilegym.patch(LlamaForCausalLM(config), fused_loss=False)
        >>> model(torch.tensor([[1, 2, 3]])).logits.shape
        torch.Size([1, 3, 99])
    """
    switches = {"rms_norm": rms_norm, "rope": rope, "mlp": mlp, "attention": attention, "moe": moe}
    switches |= {"recurrence": recurrence, "quantized": quantized}
    switches |= {"fused_loss": fused_loss, "fast_generate": fast_generate}
    for name, value in switches.items():
        check_flag(name, value)
    family = family_of(model)
    check_transformers_version()
    set_parts(model, family, switches)
    return model


def unpatch(model: Model) -> Model:
    """Give `model` its stock layers back, in place.

    Returns:
        The same model.

    Raises:
        TypeError, ValueError: it is no transformers model, or not of a supported type.

    Example:
        >>> from transformers import LlamaConfig, LlamaModel
        >>> model = LlamaModel(LlamaConfig(vocab_size=99, hidden_size=64, intermediate_size=128, num_hidden_layers=1))
        >>> tilegym.report(tilegym.unpatch(tilegym.patch(model)))["mlp"].swapped
        0
    """
    set_parts(model, family_of(model), {})
    return model


def set_parts(model: nn.Module, family: Family, switches: Mapping[str, bool]) -> None:
    from tilegym.transformers import parts, self_check  # they import transformers

    parts.restore_parts(model, family)
    if any(switches.values()):
        if family.is_inferred:  # before any of its code runs, which may seed the global generators
            parts.check_any_can_be_swapped(model, family, {})
        verdicts = self_check.verdicts(model, family)
        if family.is_inferred:
            parts.check_any_can_be_swapped(model, family, verdicts)
        hub_kernels.suspend(model)
        names = [part.name for part in parts.PARTS if switches.get(part.follows or part.name)]
        parts.swap_parts(model, family, names, verdicts)
    else:
        hub_kernels.resume(model)
    for module in model.modules():
        vars(module).pop("_compiled_call", None)  # `generate` keeps the graph of the old layers there


def check_transformers_version() -> None:
    version = importlib.metadata.version("transformers")
    if TorchVersion(version) < OLDEST_TRANSFORMERS:
        raise ImportError(f"tilegym needs transformers {OLDEST_TRANSFORMERS} or later, and {version} is installed")
