"""What `patch` would do to a model, from its config alone."""

import copy
from typing import Any, NamedTuple

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

from tilegym.transformers.families import family_of
from tilegym.transformers.family import HEADS
from tilegym.transformers.generation.obstacles import Obstacle
from tilegym.transformers.generation.reader import Reader
from tilegym.transformers.patching import patch
from tilegym.transformers.reporting import Report, report


class Support(NamedTuple):
    report: Report
    off_the_engine: str | None  # why `generate` would take the ordinary loop

    @property
    def swapped(self) -> list[str]:
        return [part.name for part in self.report.parts if part.swapped and part.name != "fast_generate"]


def weightless_model(config: Any, **options: Any) -> Any:
    """On the meta device. No remote code is run."""
    is_text = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and config.get_text_config() is config
    loader = AutoModelForCausalLM if is_text or not hasattr(config, "vision_config") else AutoModelForImageTextToText
    with torch.device("meta"):
        return loader.from_config(copy.deepcopy(config), trust_remote_code=False, **options).eval()


def support_of(config: Any) -> Support:
    """Raises `ValueError` as `patch` does."""
    model = weightless_model(config)
    found, family = report(patch(model)), family_of(model)
    engine = next((part for part in found.parts if part.name == "fast_generate"), None)
    if engine is None or not family.has(model, *HEADS):
        return Support(found, "no family's file describes its head")
    if not engine.swapped:
        return Support(found, engine.notes[0])
    try:
        family.read_decoder(Reader(model, family.has))
    except Obstacle as obstacle:
        return Support(found, str(obstacle))
    return Support(found, None)
