"""The causal convolution is bound by memory, so the peer is a copy. In training it meets flash-linear-attention's."""

import functools

from tilegym.bench.contest import Function
from tilegym.bench.peers.copy import copy_of_the_same_bytes
from tilegym.bench.peers.delta_rule import documents_of
from tilegym.bench.peers.registry import Peers, peers_for
from tilegym.cases import Case


@peers_for("causal_conv1d")
def _of_causal_conv(case: Case, backend: str) -> Peers:
    return {"fla": functools.partial(_causal_conv, case)} if case.trained else copy_of_the_same_bytes(case, backend)


def _causal_conv(case: Case) -> Function:
    from fla.modules.causal_conv1d import causal_conv1d

    options = {**case.options, **documents_of(case)}
    return lambda x, weight, *_: causal_conv1d(x.mT, weight, **options)[0].mT
