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
}
IMAGE_TOKEN = VOCABULARY - 1

each_family = pytest.mark.parametrize("family", [*OPTIONS, "gemma3"])


def tiny_config(family, **options):
    if family != "gemma3":
        return transformers.AutoConfig.for_model(family, **{**_SIZES, **OPTIONS[family], **options})
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.Gemma3Config(
        text_config=tiny_config("gemma3_text", **options),
        vision_config={**vision, "image_size": 16, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=IMAGE_TOKEN,
    )


def tiny_model(family, **options):
    config = tiny_config(family, **options)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.add_(torch.randn_like(parameter) * (0.03 if "embed" in name else 0.15))
    model.generation_config.disable_compile = True
    return model.to(DEVICE).eval()


def stock_and_patched(family, **options):
    stock = tiny_model(family, **options)
    return stock, tilegym.patch(copy.deepcopy(stock))


def tokens(*shape):
    return torch.randint(2, IMAGE_TOKEN, shape, device=DEVICE)


def assert_same(actual, expected):
    assert relative_error(actual, expected) < 2e-5


@contextlib.contextmanager
def on_kernels_alone():
    with tilegym.use_backend(under_test()), tilegym.record_calls() as calls:
        yield calls
    assert {backend for _, backend in calls} == {under_test()}
