"""Telling what the caller has brought to a call of `generate` from what transformers has made for it."""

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
