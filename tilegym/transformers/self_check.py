"""The self-check. A family's file is believed only as far as its numbers agree with the model's own code.

The model's shrunken twin runs a few tokens stock, and then with our parts on the reference ops. A release of
transformers that changes a family's arithmetic so leaves that part stock, and not wrong.
"""

import contextlib
import functools
import itertools
import json
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tilegym._originals import function_in, has_original_forward, is_admitted, replaced_globals
from tilegym._torch_internals import has_global_hooks
from tilegym.engine.batch import Feed
from tilegym.engine.runner import Runner
from tilegym.transformers import towers
from tilegym.transformers import twin as twins
from tilegym.transformers.family import Family
from tilegym.transformers.generation.obstacles import Obstacle
from tilegym.transformers.generation.reader import Reader
from tilegym.transformers.parts import PARTS, restore_parts, swap_parts

Verdicts = dict[str, str]  # by the name of a part that has to stay stock: why

_CHUNKS = (5, 2, 1)  # a prompt, more of it, and a decoding step
_TOLERANCE = 1e-4  # transformers' norms and softmax work in fp32
_ACROSS_MODULES = ("residual", "fused_loss", "fast_generate")

_thread = threading.local()


def verdicts(model: nn.Module, family: Family) -> Verdicts:
    """It runs once for a class, its settings and its code."""
    if getattr(_thread, "is_checking", False):  # NVIDIA's functions patch every model as it is made, the twin too
        return {part.name: "" for part in PARTS}
    try:
        kind, config_kind, settings = twins.blueprint(model, family)
        return _verdicts(family, kind, config_kind, _Settings(settings), (*_code_of(family), has_global_hooks()))
    except Exception as error:
        reason = f"the self-check could not run this config: {error!r}"
        if family.is_inferred:
            return {part.name: reason for part in PARTS if part.name != "quantized"}
        kinds = {type(module) for module in model.modules() if type(module).__module__ == family.modeling}
        if any(not has_original_forward(kind) or replaced_globals(kind) for kind in kinds):
            return {}  # other code, which may need a GPU; no part stands in for it anyway
        return dict.fromkeys(_ACROSS_MODULES, reason)


class _Settings(dict[str, Any]):
    def __hash__(self) -> int:  # type: ignore[override]
        return hash(json.dumps(self, default=str))


@functools.lru_cache(64)
def _verdicts(family: Family, kind: type, config_kind: type, settings: _Settings, _: tuple[object, ...]) -> Verdicts:
    def check() -> Verdicts:
        _thread.is_checking = True
        return _check(family, twins.build(family, kind, config_kind, settings))

    return twins.in_a_clean_thread(check)


def _code_of(family: Family) -> tuple[object, ...]:
    own = list(vars(sys.modules[family.modeling]).values())
    if is_admitted(family.modeling):  # a model is callable too
        own = [value for value in map(function_in, own) if isinstance(value, type | types.FunctionType)]
    kinds = [value for value in own if isinstance(value, type) and value.__module__ == family.modeling]
    return tuple(filter(callable, (*own, *(value for kind in kinds for value in vars(kind).values()))))


def _check(family: Family, twin: Any) -> Verdicts:
    tokens = torch.arange(3, 3 + 5 * sum(_CHUNKS), 5)[None]
    restore_parts(twin, family)
    twins.use_plain_recurrences(twin, family)
    ran: set[type] = set()
    with contextlib.ExitStack() as hooks:
        for module in twin.modules() if family.is_inferred else ():
            hooks.enter_context(module.register_forward_pre_hook(lambda module, _: ran.add(type(module))))
        stock = twin(tokens, use_cache=False, **{} if "fused_loss" in family.doubts else {"labels": tokens})

    def with_more(logits: Tensor) -> Tensor:
        """Without a file, nobody has read what the code does with a mask. So it is given one with a hole."""
        if not family.is_inferred:
            return towers.with_features(logits, twin, family)
        kept = tokens != tokens[0, 2]
        return torch.cat((logits[0], twin(tokens, attention_mask=kept.long(), use_cache=False).logits[kept]))

    expected = with_more(stock.logits)
    restore_parts(twin, family)

    def layers() -> tuple[Tensor, Tensor]:
        return with_more(twin(tokens, use_cache=False).logits), expected

    def loss() -> tuple[Tensor, Tensor]:
        twin.training = True  # the head alone, so there is no dropout
        return twin(tokens, labels=tokens, use_cache=False).loss, stock.loss

    def engine() -> tuple[Tensor, Tensor]:
        ends = [end - 1 for end in itertools.accumulate(_CHUNKS)]
        return _logits_on_the_engine(twin, family, tokens[0]), stock.logits[0, ends]

    found = family.unchecked_parts(ran)

    def judge(name: str, run: Callable[[], tuple[Tensor, Tensor]], swapped: list[str]) -> None:
        restore_parts(twin, family)
        swap_parts(twin, family, [each for each in swapped if each not in found], {})
        if name not in found and (reason := _disagreement(run)):
            found[name] = reason
            if name == "attention" and family.is_inferred:
                found["masks"] = reason

    names = [part.name for part in PARTS if part.name not in family.doubts and part.name not in found]
    runs = {"fused_loss": loss, "fast_generate": engine}
    swap_parts(twin, family, names, {})
    if not any(map(_disagreement, dict.fromkeys(runs.get(name, layers) for name in names))):
        return found
    for index, name in enumerate(names):  # each on top of the good ones before it
        judge(name, runs.get(name, layers), names[: index + 1])
    return found


def _logits_on_the_engine(twin: Any, family: Family, tokens: Tensor) -> Tensor:
    decoder = family.read_decoder(Reader(twin, family.has))
    runner, logits = Runner(decoder), []
    runner.read, sequence = lambda: decoder, runner.memory.new_sequence()
    for pool in runner.memory.pools:
        pool.limit = 2
    for chunk in tokens.split(_CHUNKS):
        sequence.reserve(len(chunk))
        logits += runner.run([Feed(sequence, range(sequence.length, sequence.length + len(chunk)))], chunk)
        sequence.commit()
    return torch.cat(logits)


def _disagreement(run: Callable[[], tuple[Tensor, Tensor]]) -> str | None:
    try:
        ours, theirs = run()
        error = ((ours - theirs).norm() / theirs.norm()).item()
    except Obstacle:  # such as a part that stays stock; the model meets it too, and each call names it
        return None
    except Exception as failure:
        return f"the self-check failed on the model's code: {failure!r}"
    return None if error < _TOLERANCE else f"the self-check found it {error:.1e} away from the model's own code"
