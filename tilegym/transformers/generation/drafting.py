"""transformers' switches for assisted decoding, read into a drafter and a pace for the engine."""

import contextlib
import functools
import numbers
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tilegym._originals import is_original_method
from tilegym.engine.drafts.checker import Checker
from tilegym.engine.drafts.costs import Costs
from tilegym.engine.drafts.drafter import Drafter
from tilegym.engine.drafts.lookup import Lookup
from tilegym.engine.drafts.pace import Pace, widths_up_to
from tilegym.engine.drafts.rounds import Drafts
from tilegym.logger import warn_once
from tilegym.transformers.generation.assistants import assisting
from tilegym.transformers.generation.drafted import sample_with_drafts
from tilegym.transformers.generation.loop import sample
from tilegym.transformers.generation.mtp import read_mtp
from tilegym.transformers.generation.obstacles import RESTORE_CODE, Obstacle
from tilegym.transformers.generation.request import Request
from tilegym.transformers.generation.rows import Result, Rows
from tilegym.transformers.generation.sources import Source
from tilegym.transformers.generation.state import Engine, state_of_model

_COMPARED = 8  # tokens that a lookup matches, unless the call says
_MOST_CHECKED = 256  # tokens in a step. So many are bound by arithmetic, and their scores take much memory
_MOST_TRAIL_BYTES = 384 * 2**20  # of recurrent states, for two rounds. A larger pool would not be kept between calls
_NOT_SERVED = ("assistant_early_exit", "assistant_ensemble_weight", "speculation_type")
_NO_GAIN = (
    "generate makes no drafts, as even right ones would slow this call down. "
    "They pay for few rows, and with an assistant that is small and patched."
)


@contextlib.contextmanager
def drafting(
    model: Any,
    engine: Engine,
    /,
    assistant_model: Any = None,
    assistant_tokenizer: Any = None,
    inputs_tensor: Any = None,
    **others: Any,
) -> Iterator[tuple[Callable[..., Any], bool, dict[str, Any]]]:
    """From the keywords of `_assisted_decoding`: our loop, its `keeps_last_hidden`, and the keywords of `_sample`."""
    engine.verify()
    config, name = others["generation_config"], "_get_candidate_generator"
    if name in vars(model) or not is_original_method(type(model), name):
        raise Obstacle(f"other code has replaced {name}", RESTORE_CODE)
    for option in _NOT_SERVED:
        if getattr(config, option, None) not in (None, False):
            raise Obstacle(f"the engine does not take {option}", f"leave out {option}")
    if assistant_tokenizer is not None:
        raise Obstacle("the assistant has a tokenizer of its own", "leave out assistant_tokenizer, if it is the same")
    if scaling := engine.traits.rope_scaling:
        reason = f"with {scaling} RoPE, a draft would change the tokens before it"
        raise Obstacle(reason, "leave out the assistant or the prompt lookup")
    with contextlib.ExitStack() as stack:
        source: Source
        if config.prompt_lookup_num_tokens is not None:
            compared = _count("max_matching_ngram_size", config.max_matching_ngram_size or _COMPARED)
            source = _Lookups(_count("prompt_lookup_num_tokens", config.prompt_lookup_num_tokens), False, compared)
        elif config.use_mtp:
            source = read_mtp(model, engine, others.get("inputs_embeds"))
        else:
            source = stack.enter_context(assisting(model, engine, assistant_model, config, others.get("inputs_embeds")))
        yield functools.partial(_loop, engine, source), source.reads_the_prompts_hidden, others


def _count(name: str, value: object) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name}: expected a positive int, got {value!r}")
    return int(value)


@dataclass
class _Lookups(Source):
    compared: int

    def cost(self, request: Request, count: int) -> float:
        return 0.0

    def drafter(self, request: Request, first: Result, checker: Checker, widest: int) -> Drafter:
        return Lookup(self.compared, checker.runner.device)


def _loop(engine: Engine, source: Source, model: Any, request: Request, rows: Rows, result: Result) -> Any:
    pace = _pace(engine, source, request)
    if not pace.may_draft:
        warn_once(_NO_GAIN)
    if not (pace.may_draft and request.steps):
        return sample(model, request, rows, result)
    state_of_model(model).compile_for(engine.runner, [len(request.mask) * width for width in pace.widths])
    checker = rows.checker(2 * pace.widths[-1])
    drafts = Drafts(checker, source.drafter(request, result, checker, pace.widths[-1]), pace)
    return sample_with_drafts(model, request, rows, result, drafts, engine.verify().head.weight.out_features)


def _pace(engine: Engine, source: Source, request: Request) -> Pace:
    rows, costs = len(request.mask), Costs.of(engine.verify(), engine.runner.memory, request.mask.shape[1])
    widest = min(source.longest + 1, _MOST_CHECKED // rows, _MOST_TRAIL_BYTES // (2 * rows * costs.state_bytes or 1))
    widths = [max(widest, 1)] if source.is_constant else widths_up_to(max(widest, 1))
    return Pace({width: costs.step(rows, width) + source.cost(request, width - 1) for width in widths})
