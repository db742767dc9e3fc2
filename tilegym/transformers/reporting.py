"""`report`, which reads the model as it is now, so it also shows what other code has changed since `patch`."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from tilegym._layout import MAX_HEAD_DIM
from tilegym._table import format_table
from tilegym.nn._fusion import has_hooks, is_bare_product, is_plain_linear
from tilegym.transformers.families import family_of
from tilegym.transformers.generation import lora
from tilegym.transformers.quantizers import swapping


@dataclass(frozen=True)
class PartReport:
    """One row of a `Report`.

    Attributes:
        name: the part, such as "mlp".
        swapped: how many of its modules run tilegym's ops.
        left_alone: how many do not.
        notes: why they do not, or why a swapped one is fused less far than it could be.

    Example:
        >>> from transformers import LlamaConfig, LlamaModel
        >>> model = LlamaModel(LlamaConfig(vocab_size=99, hidden_size=64, intermediate_size=128, num_hidden_layers=1))
        >>> tilegym.report(model)["mlp"]
        PartReport(name='mlp', swapped=0, left_alone=1, notes=('not switched on',))
    """

    name: str
    swapped: int
    left_alone: int
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Report:
    """What `report` returns. It prints as a table, and `report["mlp"]` gives one row, or raises `KeyError`.

    Attributes:
        family: the model's architecture.
        parts: a `PartReport` for each part that the model has.

    Example:
        >>> from transformers import LlamaConfig, LlamaModel
        >>> model = LlamaModel(LlamaConfig(vocab_size=99, hidden_size=64, intermediate_size=128, num_hidden_layers=1))
        >>> tilegym.report(model).family
        'llama'
    """

    family: str
    parts: tuple[PartReport, ...]

    def __getitem__(self, name: str) -> PartReport:
        return {part.name: part for part in self.parts}[name]

    def __str__(self) -> str:
        rows = [(part.name, part.swapped, part.left_alone, "; ".join(part.notes)) for part in self.parts]
        return f"{self.family}\n{format_table(('part', 'swapped', 'left alone', 'why'), rows)}"


def report(model: nn.Module) -> Report:
    """What `patch` swapped in `model`, what it left alone, and why. It reads the model as it is now.

    Returns:
        A `Report`, which prints as a table.

    Raises:
        TypeError, ValueError: it is no transformers model, or not of a supported type.

    Example:
        >>> from transformers import LlamaConfig, LlamaModel
        >>> model = LlamaModel(LlamaConfig(vocab_size=99, hidden_size=64, intermediate_size=128, num_hidden_layers=1))
        >>> tilegym.report(tilegym.patch(model))["mlp"].swapped
        1
    """
    family, rows = family_of(model), []
    from tilegym.transformers.parts import PARTS  # imports transformers

    for part in PARTS:
        obstacles = part.obstacles(family, model)
        swapped = [module for module in obstacles if part.is_swapped(module)]
        notes = [obstacle or "not switched on" for module, obstacle in obstacles.items() if module not in swapped]
        notes += [f"{obstacles[module]} since" for module in swapped if obstacles[module]]
        notes += filter(None, (_limit(part.name, module) for module in swapped))
        if part.name == "attention" and any(getattr(module, "head_dim", 0) > MAX_HEAD_DIM for module in swapped):
            notes.append("attention trains on the reference")
        if obstacles:
            rows.append(PartReport(part.name, len(swapped), len(obstacles) - len(swapped), tuple(dict.fromkeys(notes))))
    return Report(family.name, tuple(rows))


def _limit(part: str, module: Any) -> str | None:
    """Why a swapped module is fused less far than it could be."""
    projections = (layer for name, layer in module.named_children() if name in ("gate_proj", "up_proj", "w1", "w3"))
    if part == "mlp" and not all(map(_can_be_fused, projections)):
        return "projections with a bias, hook, shard or unusual adapter are called as they are; the activation is ours"
    if part == "fused_loss" and not is_plain_linear(module.lm_head):
        return "a head with an adapter, hook, shard or quantiser is called as it is; the loss on its logits is ours"
    if part == "residual" and module.gradient_checkpointing:
        return "a checkpointed layer trains through its stock forward, on our norms"
    if part == "quantized":
        return swapping.limit(module)
    if part != "fast_generate":
        return None
    from tilegym.transformers.generation.entry import why_not_fast  # imports transformers

    return why_not_fast(module)


def _can_be_fused(layer: Any) -> bool:
    if lora.is_layer(layer) and not (has_hooks(layer) or layer.lora_variant):
        layer = layer.base_layer
    return is_bare_product(layer) or swapping.is_swapped(layer)
