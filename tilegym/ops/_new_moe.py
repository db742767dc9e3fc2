from tilegym.ops._moe_blocks import expert_activation_backward, moe_align_block_size, sorted_expert_matmul

__all__ = ["expert_activation_backward", "moe_align_block_size", "sorted_expert_matmul"]
