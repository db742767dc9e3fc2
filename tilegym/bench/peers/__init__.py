"""What users would run in place of each op. A peer is built for one case, and then takes that case's arguments."""

from tilegym._modules import import_all_in
from tilegym.bench.peers.registry import peers_of

import_all_in(__name__)

__all__ = ["peers_of"]
