"""Telling what the caller has brought to a call of `generate` from what transformers has made for it."""

from typing import Any, NamedTuple

from transformers import generation

_CALL_OTHERS = (
    generation.PrefixConstrainedLogitsProcessor,
    generation.LogitsProcessorList,
    generation.StoppingCriteriaList,
)


def has_callers_code(*parts: object) -> bool:
    """Of processors, criteria and a streamer: whether any may run code that is not transformers'."""
    kinds = {type(part) for part in parts if part is not None}
    return any(kind in _CALL_OTHERS or not kind.__module__.startswith("transformers.") for kind in kinds)


class Brought(NamedTuple):
    """The lists as `generate` got them, before it added its own."""

    processors: Any
    criteria: Any

    @classmethod
    def to_generate(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Brought":
        given = dict(zip(("logits_processor", "stopping_criteria"), args[2:], strict=False)) | kwargs
        return cls(given.get("logits_processor"), given.get("stopping_criteria"))

    def changeable(self, *parts: object) -> frozenset[int]:
        """The `id` of each one whose settings may change during a call that has these parts."""
        brought = (*(self.processors or ()), *(self.criteria or ()))
        return frozenset(map(id, brought) if has_callers_code(*parts) else ())
