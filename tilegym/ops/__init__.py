"""The ops. Each checks its arguments and hands them to the backend that the dispatcher picks, or to `backend=`."""

from typing import TYPE_CHECKING, Any

from tilegym._quantized import NestedScales as NestedScales
from tilegym._quantized import QuantizedWeight as QuantizedWeight
from tilegym.ops._activation import gated_activation, geglu, gelu, relu, silu_and_mul
from tilegym.ops._attention import attention, attention_varlen
from tilegym.ops._attention_step import attention_step
from tilegym.ops._causal_conv import causal_conv1d, causal_conv1d_update
from tilegym.ops._causal_conv_step import causal_conv1d_step
from tilegym.ops._delta_rule import chunk_gated_delta_rule, recurrent_gated_delta_rule
from tilegym.ops._delta_rule_step import gated_delta_rule_step
from tilegym.ops._dropout import dropout
from tilegym.ops._fp8_gemm import w8a8_block_fp8_matmul, w8a8_gated_matmul
from tilegym.ops._gemm import gated_linear, linear, matmul
from tilegym.ops._gemm_normed import norm_gated_linear, norm_linear, norm_qkv
from tilegym.ops._grouped_gemm import bmm, group_gemm, ragged_bmm
from tilegym.ops._layer_norm import layer_norm
from tilegym.ops._lora import lora_expand, lora_shrink
from tilegym.ops._loss import cross_entropy, fused_linear_cross_entropy
from tilegym.ops._loss_per_token import fused_linear_divergence, fused_linear_log_probs
from tilegym.ops._mamba2 import mamba2_chunk_backward, mamba2_chunk_forward
from tilegym.ops._mhc import mhc_apply_residual, mhc_gemm_rms_scale, mhc_sinkhorn
from tilegym.ops._mla import mla, mla_decoding, sparse_mla
from tilegym.ops._mla_step import latent_attention_step
from tilegym.ops._moe import fused_moe
from tilegym.ops._moe_blocks import expert_activation_backward, moe_align_block_size, sorted_expert_matmul
from tilegym.ops._moe_step import moe_step
from tilegym.ops._paged import paged_attention, write_kv_pages
from tilegym.ops._quantize import nvfp4_quantize, per_token_group_quant_fp8, rms_norm_quant_fp8
from tilegym.ops._quantized import quantized_gated_linear, quantized_linear, quantized_moe, quantized_qkv
from tilegym.ops._quantized_unpacking import dequantize
from tilegym.ops._rms_norm import add_rms_norm, gated_rms_norm, rms_norm, rms_norm_add
from tilegym.ops._rope import rope
from tilegym.ops._router import topk_router
from tilegym.ops._sampling import choose_tokens, repetition_penalty, top_k_top_p
from tilegym.ops._softmax import softmax
from tilegym.ops._splitk_reduce import splitk_reduce
from tilegym.ops._transpose import transpose

__all__ = [
    "add_rms_norm",
    "attention",
    "attention_step",
    "attention_varlen",
    "bmm",
    "causal_conv1d",
    "causal_conv1d_step",
    "causal_conv1d_update",
    "choose_tokens",
    "chunk_gated_delta_rule",
    "cross_entropy",
    "dequantize",
    "dropout",
    "expert_activation_backward",
    "fused_linear_cross_entropy",
    "fused_linear_divergence",
    "fused_linear_log_probs",
    "fused_moe",
    "gated_activation",
    "gated_delta_rule_step",
    "gated_linear",
    "gated_rms_norm",
    "geglu",
    "gelu",
    "group_gemm",
    "latent_attention_step",
    "layer_norm",
    "linear",
    "lora_expand",
    "lora_shrink",
    "mamba2_chunk_backward",
    "mamba2_chunk_forward",
    "matmul",
    "mhc_apply_residual",
    "mhc_gemm_rms_scale",
    "mhc_sinkhorn",
    "mla",
    "mla_decoding",
    "moe_align_block_size",
    "moe_step",
    "norm_gated_linear",
    "norm_linear",
    "norm_qkv",
    "nvfp4_quantize",
    "paged_attention",
    "per_token_group_quant_fp8",
    "quantized_gated_linear",
    "quantized_linear",
    "quantized_moe",
    "quantized_qkv",
    "ragged_bmm",
    "recurrent_gated_delta_rule",
    "relu",
    "repetition_penalty",
    "rms_norm",
    "rms_norm_add",
    "rms_norm_quant_fp8",
    "rope",
    "silu_and_mul",
    "softmax",
    "sorted_expert_matmul",
    "sparse_mla",
    "splitk_reduce",
    "top_k_top_p",
    "topk_router",
    "transpose",
    "w8a8_block_fp8_matmul",
    "w8a8_gated_matmul",
    "write_kv_pages",
]


if TYPE_CHECKING:  # `compat.paths` adds NVIDIA's names to this module

    def __getattr__(name: str) -> Any: ...
