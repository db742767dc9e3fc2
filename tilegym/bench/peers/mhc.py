"""Two mHC ops are bound by memory. Sinkhorn is bound by its chain of divisions, and meets its compiled reference."""

from tilegym.bench.peers.copy import copy_of_the_same_bytes
from tilegym.bench.peers.registry import peers_for

peers_for("mhc_gemm_rms_scale", "mhc_apply_residual")(copy_of_the_same_bytes)
