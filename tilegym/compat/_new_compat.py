from tilegym.compat.adapters import (
    attention_sink_interface,
    fmha_interface,
    get_attention_sink_interface,
    get_fmha_gemma3_interface,
    get_fmha_interface,
)
from tilegym.compat.attention import (
    attention_sink,
    attention_sink_decode,
    fmha,
    fmha_decode,
    fmha_variant,
    fmha_varlen,
    gemma_attention,
    gemma_attention_decode,
    swa_attention,
)
from tilegym.compat.modules import (
    PartiallyFusedGEGLUMLP,
    PartiallyFusedSwiGLUMLP,
    get_fused_swiglu_module,
    get_rms_norm_module,
    get_swiglu,
    get_swiglu_module,
)
from tilegym.compat.rope import apply_rope_base, get_apply_rope_func

__all__ = [
    "PartiallyFusedGEGLUMLP",
    "PartiallyFusedSwiGLUMLP",
    "apply_rope_base",
    "attention_sink",
    "attention_sink_decode",
    "attention_sink_interface",
    "fmha",
    "fmha_decode",
    "fmha_interface",
    "fmha_variant",
    "fmha_varlen",
    "gemma_attention",
    "gemma_attention_decode",
    "get_apply_rope_func",
    "get_attention_sink_interface",
    "get_fmha_gemma3_interface",
    "get_fmha_interface",
    "get_fused_swiglu_module",
    "get_rms_norm_module",
    "get_swiglu",
    "get_swiglu_module",
    "swa_attention",
]
