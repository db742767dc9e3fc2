"""Tiny models of every family, with weights large enough that attention and the norms' gains matter."""

import contextlib
import copy

import pytest
import torch
import transformers

import tilegym
from tests.helpers import DEVICE, under_test
from tilegym.testing import relative_error

VOCABULARY, WINDOW = 97, 4
CACHE = (
    "cache" if "cache" in transformers.modeling_outputs.CausalLMOutputWithPast.__annotations__ else "past_key_values"
)

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
OPTIONS = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "qwen2": {"use_sliding_window": True, **_MIXED},
    "qwen3": {},
    "qwen2_moe": {"use_sliding_window": True, "shared_expert_intermediate_size": 48, **_MIXED, **_EXPERTS},
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": [0], **_EXPERTS},
    "gemma": {},
    "gemma2": {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8, **_MIXED},
    "gemma3_text": {"query_pre_attn_scalar": 8, **_MIXED},
    "mixtral": {"sliding_window": WINDOW, "num_local_experts": 4, "intermediate_size": 32},
    "phi3": {"sliding_window": WINDOW},
    "olmo3": _MIXED,
    "olmoe": {"clip_qkv": 1.5, **_EXPERTS, "intermediate_size": 32},
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 32,
        "swiglu_limit": 1.5,
        **_MIXED,
    },
    "gemma4_text": {
        **_MIXED,
        "num_hidden_layers": 4,
        "layer_types": 2 * _MIXED["layer_types"],
        "num_kv_shared_layers": 2,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 16,
        "final_logit_softcapping": 3.0,
    },
    "deepseek_v2": {
        **{"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "first_k_dense_replace": 1},
        **{"kv_lora_rank": 32, "q_lora_rank": 24, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16},
        "num_key_value_heads": 4,
    },
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16},
        "linear_value_head_dim": 16,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1, **_EXPERTS},
}
# Gemma 4 as its large models have it: experts beside the MLP, and in full layers one projection for k and v.
LARGE_GEMMA4 = {
    **{"num_hidden_layers": 2, "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, **_MIXED},
    **{"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    **{"attention_k_eq_v": True, "num_global_key_value_heads": 1},
}
RECURRENT = ("qwen3_5_text", "lfm2_moe")
IMAGE_TOKEN = VOCABULARY - 1

_ALL = (*OPTIONS, "gemma3")
_MOST_UNLIKE = ("llama", "qwen2_moe", "gemma2", "gemma3", "gemma4_text", "qwen3_5_text")


def _families(names, usual=_ALL):
    return pytest.mark.parametrize(
        "family", [pytest.param(name, marks=() if name in usual else pytest.mark.thorough) for name in names]
    )


each_family = _families(_ALL)
each_family_if_thorough = _families(_ALL, _MOST_UNLIKE)
each_family_only_if_thorough = _families(_ALL, ())


def tiny_config(family, **options):
    if family in OPTIONS:
        return transformers.AutoConfig.for_model(family, **{**_SIZES, **OPTIONS[family], **options})
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision, multimodal = {
        "gemma3": ({"image_size": 16}, {"mm_tokens_per_image": 4, "image_token_index": IMAGE_TOKEN}),
        "gemma4": (
            {"num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2, "position_embedding_size": 8},
            {"image_token_id": IMAGE_TOKEN},
        ),
        "qwen3_5": ({"depth": 1, "num_heads": 2, "out_hidden_size": 64}, {"image_token_id": IMAGE_TOKEN}),
    }[family]
    parts = {
        "text_config": tiny_config(f"{family}_text", **options),
        "vision_config": {**sizes, **vision, "patch_size": 4},
    }
    return transformers.AutoConfig.for_model(family, **parts, **multimodal)


def tiny_model(family, **options):
    config = tiny_config(family, **options)
    loader = transformers.AutoModelForCausalLM if family in OPTIONS else transformers.AutoModelForImageTextToText
    model = loader.from_config(config, attn_implementation="eager", experts_implementation="eager")
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.add_(torch.randn_like(parameter) * (0.03 if "embed" in name else 0.15))
        for name, buffer in model.named_buffers():
            if name.endswith(("layer_scalar", "expert_bias")):
                buffer.add_(torch.randn_like(buffer) * 0.15)
    model.generation_config.disable_compile = True
    return model.to(DEVICE).eval()


def stock_and_patched(family, **options):
    stock = tiny_model(family, **options)
    return stock, tilegym.patch(copy.deepcopy(stock))


def declined(family):
    """The ops whose options, in this family, the backend under test has no kernel for."""
    on_triton = {"gpt_oss": ["fused_moe"], "lfm2_moe": ["topk_router"]}
    return on_triton.get(family, []) if under_test() == "triton" else []


def ops_called(model):
    with tilegym.use_backend("pytorch"), tilegym.record_calls() as calls:
        model(tokens(1, 5))
    return {op.removeprefix("add_") for op, _ in calls}


def layer_ops(family):
    """The ops that a patched tiny model's layers call."""
    without = {
        "add_rms_norm": ("phi3", "olmo3", "gemma4_text", *RECURRENT),
        "gated_linear": ("phi3", "mixtral", "olmoe", "gpt_oss"),
    }
    own = {
        "phi3": ["gated_activation"],
        "lfm2_moe": ["causal_conv1d"],
        "qwen3_5_text": ["causal_conv1d", "chunk_gated_delta_rule", "gated_rms_norm"],
    }
    has_experts = "moe" in family or family in ("mixtral", "gpt_oss", "deepseek_v2")
    usual = (op for op, families in without.items() if family not in families)
    return {"rms_norm", "rope", "attention", *usual, *own.get(family, ()), *["fused_moe"] * has_experts}


def tokens(*shape):
    return torch.randint(2, IMAGE_TOKEN, shape, device=DEVICE)


def gemma4_prompt():
    ids = tokens(1, 9)
    ids[:, 2:6] = IMAGE_TOKEN
    patches = torch.cartesian_prod(*[torch.arange(4, device=DEVICE)] * 2)[None]
    image = {"pixel_values": torch.rand(1, 16, 48, device=DEVICE), "image_position_ids": patches}
    return {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE_TOKEN).long(), **image}


def assert_same(actual, expected):
    assert relative_error(actual, expected) < 2e-5


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def assert_same_gradients(patched, stock):
    ours, theirs = gradients(patched), gradients(stock)
    assert ours.keys() == theirs.keys()
    assert theirs
    for name in theirs:  # a bias on k has nearly no gradient, so each is judged against the size of its layer's
        size = max(theirs[name].norm(), theirs.get(name.replace(".bias", ".weight"), theirs[name]).norm())
        assert (ours[name] - theirs[name]).norm() <= 5e-5 * size, name


@contextlib.contextmanager
def on_kernels_alone(but=()):
    """The ops in `but` have to take the reference, and so do those that only cuTile has, on another backend."""
    with tilegym.use_backend(under_test()), tilegym.record_calls() as calls:
        yield calls
    assert calls
    for op, backend in calls:
        is_cutiles_alone = under_test() != "cutile" and not tilegym.has_backend_impl(op, under_test())
        assert backend == ("pytorch" if op in but or is_cutiles_alone else under_test()), op
