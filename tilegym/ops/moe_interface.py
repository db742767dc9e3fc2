"""NVIDIA's path to its MoE functions."""

from tilegym.ops import fused_moe, invoke_fused_moe_kernel, moe_align_block_size

__all__ = ["fused_moe", "invoke_fused_moe_kernel", "moe_align_block_size"]
