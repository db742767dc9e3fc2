"""Experts with options meet their compiled reference: the peer of the plain ones would drop the options."""

from tilegym.bench.peers.registry import compiled_reference, peers_for
from tilegym.cases.moe_parts import EXPERTS

peers_for(*(case.name for case in EXPERTS))(compiled_reference)
