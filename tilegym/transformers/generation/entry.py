"""A patched model's `generate`. It is transformers' own up to the token loop, so every argument means what it did.

transformers looks that loop up on the model's class, so it is shown a stand-in whose class has ours. `custom_generate`
would do too, but it drops the streamer and the tokenizer.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from transformers.generation.utils import GENERATION_MODES_MAPPING, GenerationMixin, GenerationMode

from tilegym._originals import code_digests, is_original_method
from tilegym.transformers import methods
from tilegym.transformers.forwards import StandIn
from tilegym.transformers.generation.beams import beam_search
from tilegym.transformers.generation.callers import Brought
from tilegym.transformers.generation.drafting import drafting
from tilegym.transformers.generation.loop import sample
from tilegym.transformers.generation.obstacles import RESTORE_CODE, Obstacle
from tilegym.transformers.generation.prefill import undone_on_failure
from tilegym.transformers.generation.reading import CHECKED_CLASSES, read_decoder
from tilegym.transformers.generation.request import CACHE, read_request
from tilegym.transformers.generation.rows import Rows
from tilegym.transformers.generation.state import STATE, Engine, Stale, State, state_of_model

_OUR_LOOPS = {"_sample": sample, "_beam_search": beam_search}
_ASSISTED = "_assisted_decoding"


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
    else:
        return type(model).generate(_WithOurLoops(model, brought=Brought.to_generate(args, kwargs)), *args, **kwargs)
    state_of_model(model).note(obstacle)
    return type(model).generate(model, *args, **kwargs)


def _loop(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(GenerationMixin, name))  # for the signature, from which `generate` reads what to pass
    def run(stand_in: "_WithOurLoops", *args: Any, **kwargs: Any) -> Any:
        for _ in range(2):  # by the second try, a kept engine has seen the model as it is now
            with contextlib.suppress(Stale):
                return _run(stand_in, name, args, kwargs)
        state_of_model(stand_in.original).idle = []
        return _run(stand_in, name, args, kwargs)

    return run


def _run(stand_in: "_WithOurLoops", name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    model, for_request = stand_in.original, (stand_in.brought, *args)
    state, is_stock = state_of_model(model), is_original_method(type(model), name)
    try:
        if name not in (*_OUR_LOOPS, _ASSISTED):
            remedy = "sample, or search greedily or with beams"
            raise Obstacle(f"the engine has no {name.replace('_', ' ').strip()}", remedy)
        if not is_stock or (name == "_beam_search" and hasattr(model, "_reorder_cache")):
            raise Obstacle(f"other code has replaced {name}, or a part of it", RESTORE_CODE)
        with state.lend(model) as engine:
            if name != _ASSISTED:
                return _run_on(engine, state, model, _OUR_LOOPS[name], for_request, kwargs)
            with drafting(model, engine, **kwargs) as (loop, keeps_last_hidden, others):
                return _run_on(engine, state, model, loop, for_request, others, keeps_last_hidden)
    except Obstacle as obstacle:
        state.note(obstacle)
    if stand_in.refusal is not None:
        raise stand_in.refusal

    def prefill(*args: Any, **options: Any) -> Any:
        with undone_on_failure(kwargs.get(CACHE)):
            return model._prefill(*args, **options)

    own = _Callable(model, _prefill=prefill) if is_stock and name in _OUR_LOOPS else model
    return getattr(type(model), name)(own, *args, **kwargs)


def _run_on(
    engine: Engine,
    state: State,
    model: Any,
    loop: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    keeps_last_hidden: bool = False,
) -> Any:
    try:
        if engine.traits.has_derived_tensors:
            engine.verify()
        request = read_request(model, engine, *args, **kwargs)
        if keeps_last_hidden:
            request = dataclasses.replace(request, keeps_last_hidden=True)
        state.compile_for(engine.runner, [len(request.mask)], request.first_chunks_end)
        rows = Rows(model, engine, request)
        result = rows.start()
    except Stale:
        raise
    except Exception:
        engine.verify()  # the cause may be that the model has changed
        raise
    state.last_obstacle = None
    try:
        return loop(model, request, rows, result)
    except BaseException:
        rows.abandon()
        raise


class _Callable(StandIn):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.original(*args, **kwargs)


class _WithOurLoops(StandIn):
    brought: Brought
    refusal: ValueError | None = None  # of this call, by the ordinary loop

    def _validate_generation_mode(self, mode: Any, *args: Any, **kwargs: Any) -> None:
        """The engine takes drafts that transformers refuses: for several rows, recurrent layers or a padded head."""
        model, name = self.original, "_validate_generation_mode"
        try:
            getattr(model, name)(mode, *args, **kwargs)
        except ValueError as refusal:
            is_supported = mode in (getattr(model, "_supported_generation_modes", None) or [mode])
            is_stock = name not in vars(model) and is_original_method(type(model), name)
            if not (mode == GenerationMode.ASSISTED_GENERATION and is_supported and is_stock):
                raise
            self.refusal = refusal

    def _prepare_generation_config(self, *args: Any, **kwargs: Any) -> Any:
        """To look for generation settings in a config, transformers 5.17 builds another, in a millisecond."""
        model, name = self.original, "_prepare_generation_config"
        keys = model.generation_config._get_default_generation_params().keys() - {"use_cache"}
        has_settings = any(getattr(model.config, key, None) is not None for key in keys)
        if has_settings or name in vars(model) or not is_original_method(type(model), name):
            return getattr(model, name)(*args, **kwargs)
        config = StandIn(model.config, _get_generation_parameters=dict)
        return getattr(type(model), name)(StandIn(model, config=config), *args, **kwargs)


for _name in set(GENERATION_MODES_MAPPING.values()):
    if _name.isidentifier():  # the others name code on the Hub
        setattr(_WithOurLoops, _name, _loop(_name))


def swap(model: Any) -> None:
    kinds = {type(module) for module in model.modules()}
    vars(model).update({STATE: State(), CHECKED_CLASSES: code_digests(*kinds)})
    methods.attach(model, "generate", _generate)


def restore(model: Any) -> None:
    for name in (STATE, CHECKED_CLASSES):
        vars(model).pop(name, None)
    methods.detach(model, "generate")


def is_swapped(model: Any) -> bool:
    return STATE in vars(model)


def is_foreign(model: Any) -> bool:
    own = vars(model).get("generate")
    return type(model).generate is not GenerationMixin.generate or not (own is None or methods.is_ours(own))


def why_not_fast(model: Any) -> str | None:
    """For `report`: what stands in every call's way, or else what stood in the last one's."""
    try:
        read_decoder(model)
    except Obstacle as obstacle:
        return f"it takes the ordinary loop: {obstacle}"
    reason = state_of_model(model).last_obstacle
    return reason and f"the last call took the ordinary loop: {reason}"
