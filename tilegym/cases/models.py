"""The sizes of well-known models, as arguments of `transformers.AutoConfig.for_model`."""

from typing import Any


def _shape(
    family: str, layers: int, hidden: int, inner: int, heads: tuple[int, int], vocabulary: int, **rest: Any
) -> dict[str, Any]:
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "vocab_size": vocabulary,
        "max_position_embeddings": 32768,
        **rest,
    }


def _with_tower(text: dict[str, Any], is_tied: bool) -> dict[str, Any]:
    """Qwen2.5-VL's, which is the same at every size."""
    tower = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16}
    parts = {"text_config": text, "vision_config": {**tower, "out_hidden_size": text["hidden_size"]}}
    return {"model_type": "qwen2_5_vl", **parts, "tie_word_embeddings": is_tied}


_SMALL_EXPERTS = {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_LITE_EXPERTS = {
    **{"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6},
    **{"moe_intermediate_size": 1408, "first_k_dense_replace": 1},
}

SHAPES = {
    "Qwen2-7B": _shape("qwen2", 28, 3584, 18944, (28, 4), 152064),
    "Qwen2.5-0.5B": _shape("qwen2", 24, 896, 4864, (14, 2), 151936, tie_word_embeddings=True),
    "Qwen2.5-1.5B": _shape("qwen2", 28, 1536, 8960, (12, 2), 151936, tie_word_embeddings=True),
    "Gemma2-2B": _shape("gemma2", 26, 2304, 9216, (8, 4), 256000, head_dim=256, query_pre_attn_scalar=256),
    "Gemma2-9B": _shape("gemma2", 42, 3584, 14336, (16, 8), 256000, head_dim=256, query_pre_attn_scalar=256),
    "Gemma3-12B": _shape("gemma3_text", 48, 3840, 15360, (16, 8), 262208, head_dim=256, sliding_window=1024),
    "GLM-4-9B": _shape("glm4", 40, 4096, 13696, (32, 2), 151552),
    "Qwen3-30B-A3B": _shape("qwen3_moe", 48, 2048, 6144, (32, 4), 151936, head_dim=128, **_EXPERTS),
    "Qwen3.5-2B": _shape(
        "qwen3_5_text", 24, 2048, 6144, (8, 2), 248320, linear_num_value_heads=16, tie_word_embeddings=True
    ),
    "Qwen3.5-9B": _shape("qwen3_5_text", 32, 4096, 12288, (16, 4), 248320, linear_num_value_heads=32),
    "Qwen3.5-35B-A3B": _shape("qwen3_5_moe_text", 40, 2048, 512, (16, 2), 248320, **_SMALL_EXPERTS),
    "Qwen2.5-VL-3B": _with_tower(_shape("qwen2_5_vl_text", 36, 2048, 11008, (16, 2), 151936), is_tied=True),
    "Qwen2.5-VL-7B": _with_tower(_shape("qwen2_5_vl_text", 28, 3584, 18944, (28, 4), 152064), is_tied=False),
    "DeepSeek-V2-Lite": _shape("deepseek_v2", 27, 2048, 10944, (16, 16), 102400, q_lora_rank=None, **_LITE_EXPERTS),
    "gpt-oss-20b": _shape(
        "gpt_oss", 24, 2880, 2880, (64, 8), 201088, num_local_experts=32, max_position_embeddings=131072
    ),
}
