"""Top-k and top-p. Inductor in torch 2.11 fails on the reference of two rows, so their peer is the eager one."""

import functools

from tilegym.bench.peers.registry import Peers, peers_for
from tilegym.cases import Case


@peers_for("top_k_top_p/b64-k50-p0.8", "choose_tokens/b1-k20-p0.8")
def eager_reference(case: Case, backend: str) -> Peers:
    return {"pytorch": lambda: functools.partial(case.call, backend="pytorch")}
