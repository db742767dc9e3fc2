from tilegym.ops._norm import gated_rms_norm

__all__ = ["gated_rms_norm"]
