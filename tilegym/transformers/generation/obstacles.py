"""Why a call of `generate` takes transformers' own loop, and what is attached to a model that makes it do so."""

import inspect
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from tilegym._originals import has_original_forward, home_of, replaced_globals
from tilegym.transformers import forwards, methods

# Each changes a result by rounding at most. transformers leaves the first behind after `output_hidden_states`.
_IDLE_HOOKS = ("output_capturing_hook", "make_inputs_require_grads", "make_inputs_require_grad")
_MIXED_PRECISION = ("accelerate.utils.operations", "torch.amp.autocast_mode")

RESTORE_CODE = "put transformers' own code back"
NO_REMEDY = "use a model of another family"
PATCH_AGAIN = "patch again with every switch on, and see tilegym.report(model) for what is left alone"


class Obstacle(Exception):
    """Its message is the reason, and `remedy` says what the user can do."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason)
        self.remedy = remedy


CHANGED_MID_CALL = Obstacle("the model was changed in the middle of the call", "change it between calls")


def check_code(kind: type[nn.Module]) -> None:
    if not has_original_forward(kind):
        raise Obstacle(f"{kind.__name__} has a forward from other code", RESTORE_CODE)
    if replaced := replaced_globals(kind):
        raise Obstacle(f"other code has replaced {replaced[0]}, or a function that it calls", RESTORE_CODE)


def may_have_attachments(module: nn.Module) -> bool:
    """Quick, as it is asked of every module on every call."""
    state = vars(module)
    if state["_forward_hooks"] or state["_forward_pre_hooks"] or "_hf_hook" in state or "_old_forward" in state:
        return True
    return "forward" in state and not methods.is_ours(state["forward"])


def check_attachments(name: Callable[[], str], module: nn.Module, is_understood: Callable[[object], bool]) -> None:
    """Calling the module must do nothing beyond what its class's code says."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    if not all(_is_idle(hook) or is_understood(hook) for hook in hooks):
        raise Obstacle(f"{name()} has a hook", "remove the hook")
    if "_hf_hook" in vars(module):
        reason = f"{name()} has an accelerate hook, as offloaded layers and those on several devices have"
        raise Obstacle(reason, "load the model on one device")
    if forwards.is_foreign(module):
        forward = _beneath_trainers(module.forward)
        if not methods.is_ours(forward) and forward is not type(module).forward:
            raise Obstacle(f"{name()} has a forward from other code", "delete that forward from the module")


def state_of(module: nn.Module) -> tuple[object, ...]:
    """All that a graph bakes in of a module that the engine does call."""
    tensors = (tensor.detach() for tensor in (*module.parameters(), *module.buffers()))
    return (type(module), *tensors, *(value for value in vars(module).values() if type(value) in (int, float)))


def _is_idle(hook: Any) -> bool:
    return getattr(hook, "__name__", "") in _IDLE_HOOKS and home_of(hook).startswith(("transformers.", "peft."))


def _beneath_trainers(forward: Any) -> Any:
    """Without accelerate's mixed precision, and without TRL's wrapper, which hands on a call that has no labels."""
    while True:
        if isinstance(forward, types.MethodType):
            forward = forward.__func__
        elif home_of(forward) in _MIXED_PRECISION and hasattr(forward, "__wrapped__"):
            forward = forward.__wrapped__
        elif home_of(forward) == "trl.trainer.utils" and forward.__code__.co_name == "_fused_forward":
            forward = inspect.getclosurevars(forward).nonlocals.get("original_forward")
        else:
            return forward
