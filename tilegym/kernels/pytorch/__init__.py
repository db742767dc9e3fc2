"""The reference backend: every op in plain PyTorch, on every device, differentiable."""

from tilegym._modules import import_all_in

import_all_in(__name__)

__all__ = ["unavailable_reason"]


def unavailable_reason() -> None:
    return None
