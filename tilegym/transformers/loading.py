"""What `tilegym run` does with each model that a program makes."""

import functools
import inspect
import json
import os
import sys
import traceback

from torch import nn

from tilegym.transformers.patching import patch, unpatch
from tilegym.transformers.reporting import report

SWITCHES_VARIABLE = "TILEGYM_RUN_SWITCHES"  # `patch`'s keywords, as JSON


def patch_new_model(model: nn.Module, is_loaded: bool) -> None:
    """Patch it or leave it stock, and say which in one line. The program knows nothing of us, so no error reaches it.

    Args:
        is_loaded: it comes from `from_pretrained`, so it is finished even if it is to be a part of another model.
    """
    if _is_left_to_a_caller(model, is_loaded):
        return
    name = type(model).__name__
    try:
        if _swapped_parts(model):  # the program has chosen for itself
            return
        try:
            patch(model, **json.loads(os.environ.get(SWITCHES_VARIABLE, "{}")))
        except Exception:
            unpatch(model)
            raise
        parts = _swapped_parts(model)
    except Exception as error:
        reason = str(error).removeprefix("model: ") if type(error) is ValueError else repr(error)
        _say_once(f"{name} stays stock: {reason}")
    else:
        _say(f"patched {name}: {', '.join(parts)}" if parts else f"{name} stays stock: no part was swapped")


def _is_left_to_a_caller(model: nn.Module, is_loaded: bool) -> bool:
    """Whether it is unfinished, a part of a model that is being built, or ours, as the self-check's twin is."""
    from transformers import PreTrainedModel

    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module, function = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        if module.startswith("tilegym.") and module != __name__:
            return True
        if is_loaded:
            continue
        if module == PreTrainedModel.__module__ and function in ("from_pretrained", "_from_config"):
            return True
        if function == "__init__":
            owner = frame.f_locals.get("self")
            if owner is not model and isinstance(owner, PreTrainedModel):
                return True
    return False


def _swapped_parts(model: nn.Module) -> list[str]:
    return [part.name for part in report(model).parts if part.swapped]


def _say(line: str) -> None:
    """Not through `logging`, which the program may have silenced, or pointed at its own output."""
    if sys.stderr is not None:
        sys.stderr.write(f"tilegym: {' '.join(line.split())}\n")  # at once, as ranks share the stream


_say_once = functools.cache(_say)
