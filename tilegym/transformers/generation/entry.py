"""A patched model's `generate`. It is transformers' own up to the token loop, so every argument means what it did.

transformers looks that loop up on the model's class, so it is shown a stand-in whose class has ours. `custom_generate`
would do too, but it drops the streamer and the tokenizer.
"""

import functools
from collections.abc import Callable
from typing import Any

from transformers.generation.utils import GENERATION_MODES_MAPPING, GenerationMixin

from tilegym._originals import is_original_method
from tilegym.transformers import methods
from tilegym.transformers.families import family_of
from tilegym.transformers.forwards import StandIn
from tilegym.transformers.generation.family_readers import read_decoder
from tilegym.transformers.generation.keeping import forget, sessions_of
from tilegym.transformers.generation.loop import generate_tokens
from tilegym.transformers.generation.obstacles import RESTORE_CODE, Obstacle
from tilegym.transformers.generation.prefill import undone_on_failure
from tilegym.transformers.generation.request import CACHE, read_request

_SWITCH = "_tilegym_fast_generate"
_REMEDIES = {"_beam_search": "pass num_beams=1", "_assisted_decoding": "leave out the assistant or the prompt lookup"}


def _generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_swapped(model):  # other code has wrapped this, and then unpatched
        return type(model).generate(model, *args, **kwargs)
    # In these cases other code is handed the model, and must get the real one.
    if type(model).generate is not GenerationMixin.generate:
        obstacle = Obstacle("its class has a generate of its own", RESTORE_CODE)
    elif kwargs.get("custom_generate") is not None or kwargs.get("trust_remote_code"):
        obstacle = Obstacle(
            "it brought, or may load, generation code of its own", "leave out custom_generate and trust_remote_code"
        )
    elif kwargs.get("cache_implementation") == "paged":
        obstacle = Obstacle("a paged cache takes continuous batching", "leave out cache_implementation")
    else:
        return type(model).generate(_WithOurLoop(model), *args, **kwargs)
    sessions_of(model).note(obstacle)
    return type(model).generate(model, *args, **kwargs)


def _sample(stand_in: StandIn, *args: Any, **kwargs: Any) -> Any:
    model = stand_in.original
    try:
        decoder = read_decoder(model, family_of(model))
        request = read_request(model, decoder, *args, **kwargs)
    except Obstacle as obstacle:
        sessions_of(model).note(obstacle)
    else:
        return generate_tokens(model, decoder, request)

    def prefill(*args: Any, **options: Any) -> Any:
        with undone_on_failure(kwargs.get(CACHE)):
            return model._prefill(*args, **options)

    is_stock = is_original_method(type(model), "_sample")
    return type(model)._sample(StandIn(model, _prefill=prefill) if is_stock else model, *args, **kwargs)


def _ordinary(loop: str) -> Callable[..., Any]:
    reason = f"the step has no {loop.replace('_', ' ').strip()}"
    remedy = _REMEDIES.get(loop, "sample, or search greedily")

    @functools.wraps(getattr(GenerationMixin, loop))  # for the signature, from which `generate` reads what to pass
    def run(stand_in: StandIn, *args: Any, **kwargs: Any) -> Any:
        model = stand_in.original
        sessions_of(model).note(Obstacle(reason, remedy))
        return getattr(type(model), loop)(model, *args, **kwargs)

    return run


class _WithOurLoop(StandIn):
    _sample = _sample


for _loop in set(GENERATION_MODES_MAPPING.values()) - {"_sample"}:
    if _loop.isidentifier():  # the others name code on the Hub
        setattr(_WithOurLoop, _loop, _ordinary(_loop))


def swap(model: Any) -> None:
    vars(model)[_SWITCH] = True
    methods.attach(model, "generate", _generate)


def restore(model: Any) -> None:
    vars(model).pop(_SWITCH, None)
    methods.detach(model, "generate")
    forget(model)


def is_swapped(model: Any) -> bool:
    return _SWITCH in vars(model)


def is_foreign(model: Any) -> bool:
    own = vars(model).get("generate")
    return type(model).generate is not GenerationMixin.generate or not (own is None or methods.is_ours(own))


def why_not_fast(model: Any) -> str | None:
    """For `report`: what stands in every call's way, or else what stood in the last one's."""
    try:
        read_decoder(model, family_of(model))
    except Obstacle as obstacle:
        return f"it takes the ordinary loop: {obstacle}"
    reason = sessions_of(model).last_obstacle
    return reason and f"the last call took the ordinary loop: {reason}"
