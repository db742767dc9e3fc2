from tilegym.compat.moe import invoke_fused_moe_kernel, moe_actgrad_bwd

__all__ = ["invoke_fused_moe_kernel", "moe_actgrad_bwd"]
