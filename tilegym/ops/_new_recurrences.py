from tilegym.ops._causal_conv import causal_conv1d, causal_conv1d_update
from tilegym.ops._delta_rule import chunk_gated_delta_rule, recurrent_gated_delta_rule
from tilegym.ops._mamba2 import mamba2_chunk_backward, mamba2_chunk_forward

__all__ = [
    "causal_conv1d",
    "causal_conv1d_update",
    "chunk_gated_delta_rule",
    "mamba2_chunk_backward",
    "mamba2_chunk_forward",
    "recurrent_gated_delta_rule",
]
