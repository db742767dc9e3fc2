"""The ops of NVIDIA's TileGym 1.5.1, by import path. A lambda has an op's positions and defaults, and after its `*` the
other keywords that the op takes. A position on which NVIDIA's declaration and its kernel disagree is among those.

`...` stands for a default that is spelled otherwise here, to the same effect.
"""

import torch

# fmt: off
OPS = {
    "softmax": lambda x, use_tma=False, *, use_chunked, use_multi_wave, use_online: 0,
    "rms_norm": lambda input, normalized_shape, weight, eps, bias=None, mode=None, offset=0.0: 0,
    "apply_rope_base":
        lambda q, k, cos, sin, position_ids=None, unsqueeze_dim=1, use_tma=False, partial_rotary_factor=1.0: 0,
    "silu_and_mul": lambda input, out=None, *, kernel_type: 0,
    "get_swiglu": lambda: 0,
    "matmul": lambda a, b, trans_a=..., trans_b=..., static_persistent=True, use_tma=None, *, kernel_configs: 0,
    "fmha": lambda q, k, v, scaling=None, is_causal=True, *, kernel_configs, has_backward: 0,
    "fmha_decode": lambda q, k, v, sm_scale, kv_len_per_split=None: 0,
    "gemma_attention":
        lambda q, k, v, scaling=None, window_size=0, soft_cap=None, is_causal=True, *, use_autotune: 0,
    "gemma_attention_decode":
        lambda q, k, v, scaling=None, window_size=0, soft_cap=None, kv_len_per_split=None, *, sm_scale: 0,
    "fused_moe": lambda hidden_states, w1, w2, topk_weights, topk_ids: 0,
    "fused_linear_cross_entropy":
        lambda hidden_states, weight, target, bias=None, ignore_index=-100, chunk_size=..., reduction="mean": 0,
    "get_apply_rope_func": lambda model="llama": 0,
    "get_rms_norm_module": lambda model="llama": 0,
    "get_swiglu_module": lambda: 0,
    "get_fused_swiglu_module": lambda: 0,
    "fmha_varlen": lambda q, k, v, scaling=None, is_causal=True, q_lens=None, kv_lens=None, *, kernel_configs: 0,
    "fmha_variant":
        lambda q, k, v, scaling=None, is_causal=True, q_lens=None, kv_lens=None, bias_type=None, bias=None,
        dropout=0.0, seed=..., window_size=0, random_mask=None, layout="bnsd", *, soft_cap, kernel_configs: 0,
    "swa_attention": lambda q, k, v, window_size, scaling=None, is_causal=True: 0,
    "attention_sink": lambda query, key, value, sinks, sm_scale=0.125, sliding_window=None, start_q=0: 0,
    "attention_sink_decode":
        lambda query, key, value, sinks, sm_scale=0.125, sliding_window=None, start_q=0, kv_len_per_split=None: 0,
    "mla": lambda q, k, v, qpe, kpe, is_causal, scaling=None, *, kernel_configs: 0,
    "sparse_mla": lambda q, k, v, indices, qpe, kpe, is_causal=True, scaling=None, *, kernel_configs: 0,
    "mla_decoding": lambda q, qpe, kv, kpe, sm_scale=None, transpose=True: 0,
    "mla_decoding_split_kv": lambda q, qpe, kv, kpe, sm_scale=None, kv_len_per_split=None: 0,
    "splitk_reduce": lambda attn_splitk_out, lse_splitk_out, attn_out, S_kv: 0,
    "layer_norm_legacy": lambda x, normalized_shape, weight, bias, eps, weight_shift=0.0, *, input: 0,
    "layer_norm": lambda x, start_dim, end_dim, weight, bias, eps, weight_shift=0.0: 0,
    "persistent_layer_norm": lambda input, normalized_shape, weight, bias, eps, mean=None, rstd=None: 0,
    "dropout": lambda x, seed, p=0.5, training=True, inplace=False: 0,
    "bmm": lambda a, b, transpose_a=..., transpose_b=..., static_persistent=True, *, use_tma, kernel_configs: 0,
    "group_gemm": lambda group_A, group_B, static_persistent=True, *, transpose_b, use_tma, kernel_configs: 0,
    "transpose": lambda inp, out=None, static_persistent=None: 0,
    "linear_gluact_linear": lambda input, weight_act, weight_noact, weight2, act_type="silu", *, kernel_configs: 0,
    "w8a8_block_fp8_matmul": lambda A, B, As, Bs, block_size=None, output_dtype=..., *, use_tma, kernel_configs: 0,
    "nvfp4_quantize": lambda x, s_enc=1.0, *, occupancy: 0,
    "moe_actgrad_bwd":
        lambda dout, h, w2, dh, ds, b2, db2, a_prime, topk_scores, expert_frequency_offset, x_gather_idx,
        s_scatter_idx, activation_type, max_tokens_per_expert=None, *, kernel_configs: 0,
    "mhc_gemm_rms_scale": lambda x, w, n, alpha_pre, alpha_post, alpha_res, bias, *, cfg, w_nt: 0,
    "mhc_sinkhorn": lambda y, n: 0,
    "mhc_apply_residual": lambda x, f_out, y, n: 0,
    "recurrent_gated_delta_rule":
        lambda query, key, value, g, beta, initial_state=None, output_final_state=False,
        use_qk_l2norm_in_kernel=False, *, persistent: 0,
    "chunk_gated_delta_rule":
        lambda query, key, value, g, beta, chunk_size=64, initial_state=None, output_final_state=False,
        use_qk_l2norm_in_kernel=False: 0,
    "mamba2_chunk_forward": lambda x, a, b, c, d, dt, init_state, chunk_size=64: 0,
    "mamba2_chunk_backward":
        lambda x, a, b, c, d, dt, init_state, dout, dfinal_state, chunk_size=64, state_dtype=torch.float32: 0,
}

ADAPTERS = {
    "fmha_interface":
        lambda q, k, v, is_causal=True, scaling=None, backend=None, has_backward=False, kernel_configs=None: 0,
    "mla_interface": lambda q, k, v, qpe, kpe, is_causal, scaling=None, kernel_configs=None, backend=None: 0,
    "mla_decoding_interface": lambda q, qpe, kv, kpe, sm_scale, transpose, backend=None: 0,
    "attention_sink_interface":
        lambda q, k, v, sinks, scaling=None, sliding_window=None, start_q=None, backend=None, *, kernel_configs: 0,
    "get_fmha_interface": lambda backend=None, kernel_configs=None: 0,
    "get_fmha_gemma3_interface": lambda backend=None, kernel_configs=None: 0,
    "get_attention_sink_interface": lambda backend=None: 0,
}

ACTIVATIONS = {
    "relu": lambda x: 0,
    "gelu": lambda x, approximate="none", *, input: 0,
    "geglu": lambda input, dim=-1, approximate="none": 0,
}

MOE = {
    "fused_moe": OPS["fused_moe"],
    "moe_align_block_size": lambda topk_ids, block_size, num_experts: 0,
    "invoke_fused_moe_kernel":
        lambda A, B, C, A_scale, B_scale, topk_weights, topk_ids, sorted_token_ids, expert_ids, num_tokens_post_padded,
        mul_routed_weight, top_k, config, compute_type, use_fp8_w8a8, use_int8_w8a16=False, block_shape=None: 0,
}

MLPS = dict.fromkeys(
    ("PartiallyFusedSwiGLUMLP", "PartiallyFusedGEGLUMLP"), lambda config, hidden_size=None, intermediate_size=None: 0
)

SELECTOR = {
    "set_backend": lambda backend: 0,
    "get_current_backend": lambda: 0,
    "get_available_backends": lambda: 0,
    "is_backend_available": lambda backend: 0,
    "assert_backend_available": lambda backend: 0,
    "get_available_triton_backend": lambda: 0,
}
DISPATCHER = {
    "dispatch": lambda name, fallback_backend="pytorch": 0,
    "register_impl": lambda name, backend: 0,
    "has_backend_impl": lambda name, backend: 0,
    "get_available_backends_for_op": lambda name: 0,
    "get_registry_info": lambda: 0,
    "print_registry_info": lambda: 0,
}
LOGGING = {
    "get_logger": lambda name=None: 0,
    "warn_once": lambda message, category=None: 0,
    "set_log_level": lambda level: 0,
    "set_env_log_level": lambda level: 0,
}
# fmt: on

_NOT_AT_THE_TOP = ("assert_backend_available", "get_available_triton_backend")

PATHS = {
    "tilegym": {name: form for name, form in (SELECTOR | DISPATCHER | LOGGING).items() if name not in _NOT_AT_THE_TOP},
    "tilegym.logger": LOGGING,
    "tilegym.autotune": dict.fromkeys(("is_autotune_disabled", "is_autotune_enabled"), lambda: 0),
    "tilegym.backend": SELECTOR | DISPATCHER,
    "tilegym.backend.selector": SELECTOR,
    "tilegym.backend.dispatcher": DISPATCHER,
    "tilegym.ops": OPS | ADAPTERS,
    "tilegym.ops.ops": OPS,
    "tilegym.ops.attn_interface": ADAPTERS,
    "tilegym.ops.activation": ACTIVATIONS,
    "tilegym.ops.moe_interface": MOE,
    "tilegym.ops.fused_mlp": MLPS,
}
