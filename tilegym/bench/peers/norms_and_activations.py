from tilegym.bench.peers.copy import copy_of_the_same_bytes
from tilegym.bench.peers.registry import peers_for

peers_for("gated_rms_norm", "layer_norm", "gelu", "relu", "geglu", "dropout")(copy_of_the_same_bytes)
