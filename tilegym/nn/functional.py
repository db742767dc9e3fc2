"""Our kernels under the signatures and meanings that torch and flash-attn give these functions."""

from tilegym.nn._like_flash_attn import flash_attn_func, flash_attn_varlen_func
from tilegym.nn._like_torch import cross_entropy, layer_norm, rms_norm, scaled_dot_product_attention, softmax

__all__ = [
    "cross_entropy",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "layer_norm",
    "rms_norm",
    "scaled_dot_product_attention",
    "softmax",
]
