"""The cuTile backend. Each file holds one family: its kernels first, then the launchers that the dispatcher calls."""

from tilegym._modules import import_all_in
from tilegym.kernels.cutile.registration import BACKEND

import_all_in(__name__)

unavailable_reason = BACKEND.unavailable_reason

__all__ = ["unavailable_reason"]
