"""A patched model's `generate`. It is transformers' own up to the token loop, so every argument means what it did.

transformers looks that loop up on the model's class, so it is shown a stand-in whose class has ours. `custom_generate`
would do too, but it drops the streamer and the tokenizer.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from transformers.generation.utils import GENERATION_MODES_MAPPING, GenerationMixin

from tilegym.transformers.families import family_of
from tilegym.transformers.forwards import StandIn
from tilegym.transformers.generation.family_readers import read_decoder
from tilegym.transformers.generation.keeping import forget, sessions_of
from tilegym.transformers.generation.loop import generate_tokens
from tilegym.transformers.generation.reading import Obstacle
from tilegym.transformers.generation.request import read_request

_SWITCH = "_tilegym_fast_generate"


class _Generate:
    """Acts as a method. A real one would not pickle, and a closure would tie a copy to the original."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self._model
        # Since `patch`, other code may have wrapped this and then unpatched, or changed the class.
        if not is_swapped(model) or type(model).generate is not GenerationMixin.generate:
            return type(model).generate(model, *args, **kwargs)
        # Such code is handed the model, and must get the real one.
        if kwargs.get("custom_generate") is not None or kwargs.get("trust_remote_code"):
            sessions_of(model).last_obstacle = "it brought generation code of its own"
            return type(model).generate(model, *args, **kwargs)
        return type(model).generate(_WithOurLoop(model), *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(types.MethodType(type(self._model).generate, self._model))


def _sample(stand_in: StandIn, *args: Any, **kwargs: Any) -> Any:
    model = stand_in.original
    try:
        decoder = read_decoder(model, family_of(model))
        request = read_request(decoder, *args, **kwargs)
    except Obstacle as obstacle:
        reason = str(obstacle)
    else:
        sessions_of(model).last_obstacle = None
        return generate_tokens(model, decoder, request)
    return _ordinary("_sample", reason)(stand_in, *args, **kwargs)


def _ordinary(loop: str, reason: str) -> Callable[..., Any]:
    def run(stand_in: StandIn, *args: Any, **kwargs: Any) -> Any:
        model = stand_in.original
        sessions_of(model).last_obstacle = reason
        return getattr(type(model), loop)(model, *args, **kwargs)

    return run


class _WithOurLoop(StandIn):
    _sample = _sample


for _loop in set(GENERATION_MODES_MAPPING.values()) - {"_sample"}:
    if _loop.isidentifier():  # the others name code on the Hub
        _run = _ordinary(_loop, f"the step has no {_loop.replace('_', ' ').strip()}")
        # With the signature, from which `generate` reads what to pass.
        setattr(_WithOurLoop, _loop, functools.wraps(getattr(GenerationMixin, _loop))(_run))


def swap(model: Any) -> None:
    vars(model).update({_SWITCH: True, "generate": _Generate(model)})


def restore(model: Any) -> None:
    vars(model).pop(_SWITCH, None)
    if isinstance(vars(model).get("generate"), _Generate):
        del model.generate
    forget(model)


def is_swapped(model: Any) -> bool:
    return _SWITCH in vars(model)


def is_foreign(model: Any) -> bool:
    own = vars(model).get("generate")
    return type(model).generate is not GenerationMixin.generate or not (own is None or isinstance(own, _Generate))


def why_not_fast(model: Any) -> str | None:
    """For `report`: what stands in every call's way, or else what stood in the last one's."""
    try:
        read_decoder(model, family_of(model))
    except Obstacle as obstacle:
        return f"it takes the ordinary loop: {obstacle}"
    reason = sessions_of(model).last_obstacle
    return reason and f"the last call took the ordinary loop: {reason}"
