"""Activation checkpointing runs a forward pass again within backward, and needs it to keep the same tensors.

Backends keep different ones, so the second pass has to take the first one's backend, whatever is chosen by then.
PyTorch has no public way to add to the state that it restores.
"""

from typing import Any

from torch._C._autograd import _top_saved_tensors_default_hooks


def claim_frame() -> Any:
    """PyTorch's record of the checkpoint whose first pass is running; None if there is none, or it has been claimed.

    Its `recompute_fn` runs the second pass.
    """
    hooks: Any = _top_saved_tensors_default_hooks(False)
    if hooks is None or getattr(hooks[0], "__qualname__", "") != "_checkpoint_hook.__init__.<locals>.pack_hook":
        return None
    frame = hooks[0].__closure__[hooks[0].__code__.co_freevars.index("frame")].cell_contents
    if hasattr(frame, "_tilegym_claimed"):
        return None
    frame._tilegym_claimed = True
    return frame
