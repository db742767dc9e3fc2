"""Swapping tilegym's ops into transformers models. transformers itself is imported when a model is patched."""

from tilegym.transformers.monkey_patch import (
    apply_tilegym_kernel_to_deepseek_v2,
    apply_tilegym_kernel_to_gemma,
    apply_tilegym_kernel_to_gemma2,
    apply_tilegym_kernel_to_gemma3,
    apply_tilegym_kernel_to_gemma4,
    apply_tilegym_kernel_to_gpt_oss,
    apply_tilegym_kernel_to_lfm2_moe,
    apply_tilegym_kernel_to_llama,
    apply_tilegym_kernel_to_mistral,
    apply_tilegym_kernel_to_mixtral,
    apply_tilegym_kernel_to_olmo3,
    apply_tilegym_kernel_to_olmoe,
    apply_tilegym_kernel_to_phi3,
    apply_tilegym_kernel_to_qwen2,
    apply_tilegym_kernel_to_qwen2_moe,
    apply_tilegym_kernel_to_qwen3,
    apply_tilegym_kernel_to_qwen3_moe,
)
from tilegym.transformers.patching import patch, unpatch
from tilegym.transformers.reporting import PartReport, Report, report

__all__ = [
    "PartReport",
    "Report",
    "apply_tilegym_kernel_to_deepseek_v2",
    "apply_tilegym_kernel_to_gemma",
    "apply_tilegym_kernel_to_gemma2",
    "apply_tilegym_kernel_to_gemma3",
    "apply_tilegym_kernel_to_gemma4",
    "apply_tilegym_kernel_to_gpt_oss",
    "apply_tilegym_kernel_to_lfm2_moe",
    "apply_tilegym_kernel_to_llama",
    "apply_tilegym_kernel_to_mistral",
    "apply_tilegym_kernel_to_mixtral",
    "apply_tilegym_kernel_to_olmo3",
    "apply_tilegym_kernel_to_olmoe",
    "apply_tilegym_kernel_to_phi3",
    "apply_tilegym_kernel_to_qwen2",
    "apply_tilegym_kernel_to_qwen2_moe",
    "apply_tilegym_kernel_to_qwen3",
    "apply_tilegym_kernel_to_qwen3_moe",
    "patch",
    "report",
    "unpatch",
]
