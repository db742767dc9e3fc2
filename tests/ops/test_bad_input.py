"""Bad input is refused by name, before any launch."""

import inspect
import math

import pytest
import torch

from tests.calls import call_of, each_op
from tests.helpers import cutile_only, randn, tensor, under_test
from tilegym.kernels.cutile.launch import Kernel

pytestmark = [pytest.mark.usefixtures("kernels"), cutile_only]  # the checks come before any backend


@pytest.fixture(autouse=True)
def _no_launch(monkeypatch):
    monkeypatch.setattr(Kernel, "_kernel_for", lambda *_: pytest.fail("a kernel was launched"))


def named_call(name):
    op, args, kwargs = call_of(name)
    return op, dict(inspect.signature(op).bind(*args, **kwargs).arguments)


@each_op
def test_each_tensor_is_checked(name):
    op, arguments = named_call(name)
    tensors = {argument: value for argument, value in arguments.items() if torch.is_tensor(value)}
    for index, (argument, value) in enumerate(tensors.items()):
        sparse = torch.empty(value.shape, dtype=value.dtype, device=value.device, layout=torch.sparse_coo)
        wrong = [(TypeError, value.tolist()), (TypeError, value.to(torch.int16)), (TypeError, sparse)]
        if index:
            wrong += [
                (ValueError, value.to("meta")),
                (ValueError, value[None]),
                (ValueError, value[(slice(1, None),) * value.ndim]),
            ]
        for error, replacement in wrong:
            # Where an argument sets a size, the error names a later one that disagrees with it.
            blamed = "|".join(tensors) if error is ValueError and not replacement.is_meta else argument
            with pytest.raises(error, match=rf"^({blamed}): expected"):
                op(**{**arguments, argument: replacement}, backend=under_test())


@each_op
def test_unknown_keywords_and_backends(name):
    op, arguments = named_call(name)
    with pytest.raises(TypeError, match="use_magic"):
        op(**arguments, use_magic=True)
    with pytest.raises(ValueError, match=r"unknown backend 'cutlie'.*cutile"):
        op(**arguments, backend="cutlie")


@pytest.mark.parametrize(
    ("name", "argument", "make", "error"),
    [
        ("softmax", "dim", lambda: 3, ValueError),
        ("softmax", "dim", lambda: 1.0, TypeError),
        ("rms_norm", "normalized_shape", lambda: (95,), ValueError),
        ("rms_norm", "normalized_shape", lambda: (), ValueError),
        ("rms_norm", "normalized_shape", lambda: "96", TypeError),
        ("rms_norm", "eps", lambda: -1.0, ValueError),
        ("rms_norm", "eps", lambda: math.nan, ValueError),
        ("rms_norm", "eps", lambda: None, TypeError),
        ("rms_norm", "bias", lambda: randn(95), ValueError),
        ("add_rms_norm", "residual", lambda: randn(2, 20, 96).half(), TypeError),
        ("add_rms_norm", "offset", lambda: math.inf, ValueError),
        ("rope", "rotary_dim", lambda: 7, ValueError),
        ("rope", "rotary_dim", lambda: 98, ValueError),
        ("rope", "interleaved", lambda: "yes", TypeError),
        ("gated_activation", "activation", lambda: "relu", ValueError),
        ("silu_and_mul", "input", lambda: randn(2, 95), ValueError),
        ("silu_and_mul", "out", lambda: randn(2, 20, 96), ValueError),
        ("matmul", "trans_a", lambda: "T", TypeError),
        ("matmul", "b", lambda: randn(48, 96), ValueError),
        ("linear", "activation", lambda: "SiLU", ValueError),
        ("linear", "weight", lambda: randn(48, 96).float(), TypeError),
        ("gated_linear", "activation", lambda: None, ValueError),
        ("attention", "q", lambda: randn(4, 20, 96), ValueError),
        ("attention", "q", lambda: randn(2, 0, 20, 96), ValueError),
        ("attention", "v", lambda: randn(2, 2, 20, 0), ValueError),
        ("attention", "causal", lambda: 1, TypeError),
        ("attention", "window", lambda: 0, ValueError),
        ("attention", "window", lambda: (4, 0), TypeError),
        ("attention", "softcap", lambda: 0.0, ValueError),
        ("attention", "scale", lambda: math.nan, ValueError),
        ("attention", "key_mask", lambda: randn(2, 20), TypeError),
        ("attention", "key_mask", lambda: randn(2, 1, 20, 20) > 0, ValueError),
        ("attention", "kv_lens", lambda: tensor([1, 2, 3]), ValueError),
        ("attention", "q_offset", lambda: 2**31, ValueError),
        ("attention", "q_offset", lambda: tensor([1, 2, 3]), ValueError),
        ("attention", "segment_ids", lambda: tensor([[0] * 19] * 2), ValueError),
        ("attention", "bias", lambda: randn(3, 20, 20), ValueError),
        ("attention", "bias", lambda: randn(20, 20) > 0, TypeError),
        ("attention", "alibi_slopes", lambda: randn(2), ValueError),
        ("attention_varlen", "cu_seqlens_q", lambda: tensor([], torch.int32), ValueError),
        ("attention_varlen", "max_seqlen_k", lambda: tensor(20), TypeError),
        ("attention_varlen", "window", lambda: (4, 0), TypeError),
        ("cross_entropy", "reduction", lambda: "batchmean", ValueError),
        ("cross_entropy", "label_smoothing", lambda: 1.5, ValueError),
        ("cross_entropy", "ignore_index", lambda: None, TypeError),
        ("cross_entropy", "target", lambda: randn(2, 20, 96), TypeError),
        ("fused_linear_cross_entropy", "chunk_size", lambda: 0, ValueError),
        ("fused_linear_cross_entropy", "softcap", lambda: -1.0, ValueError),
        ("fused_linear_cross_entropy", "weight", lambda: randn(0, 64), ValueError),
        ("fused_linear_log_probs", "temperature", lambda: 0.0, ValueError),
        ("fused_linear_log_probs", "return_entropy", lambda: 1, TypeError),
        ("fused_linear_divergence", "beta", lambda: 1.5, ValueError),
        ("fused_linear_divergence", "teacher_softcap", lambda: -1.0, ValueError),
        ("fused_linear_divergence", "teacher_weight", lambda: randn(95, 32), ValueError),
        ("topk_router", "top_k", lambda: 61, ValueError),
        ("topk_router", "normalize", lambda: 1, TypeError),
        ("norm_gated_linear", "activation", lambda: "relu", ValueError),
        ("norm_qkv", "eps", lambda: -1.0, ValueError),
        ("attention_step", "q", lambda: randn(20, 3, 96), ValueError),
        ("attention_step", "k_cache", lambda: randn(20, 2, 0, 96), ValueError),
        ("attention_step", "v_cache", lambda: randn(1, 2, 40, 96).expand(20, -1, -1, -1), ValueError),
        ("attention_step", "window", lambda: 0, ValueError),
        ("attention_step", "interleaved", lambda: 1, TypeError),
        ("attention_step", "gate", lambda: randn(20, 2, 96), ValueError),
        ("moe_step", "top_k", lambda: 7, ValueError),
        ("moe_step", "w1", lambda: randn(6, 32, 96), ValueError),
        ("causal_conv1d_step", "states", lambda: randn(22, 96, 3), ValueError),
        ("causal_conv1d_step", "states", lambda: randn(22, 96, 4).float(), TypeError),
        ("causal_conv1d_step", "states", lambda: randn(1, 96, 4).expand(22, -1, -1), ValueError),
        ("causal_conv1d_step", "activation", lambda: "relu", ValueError),
        ("gated_delta_rule_step", "v", lambda: randn(20, 3, 40), ValueError),
        ("gated_delta_rule_step", "states", lambda: randn(22, 4, 24, 40), TypeError),
        ("gated_delta_rule_step", "eps", lambda: -1.0, ValueError),
        ("latent_attention_step", "q", lambda: randn(20, 3, 8), ValueError),
        ("latent_attention_step", "up_weight", lambda: randn(3 * 24, 48), ValueError),
        ("latent_attention_step", "up_weight", lambda: randn(131, 48), ValueError),
        ("latent_attention_step", "pages", lambda: randn(0, 16, 56), ValueError),
        ("latent_attention_step", "block_table", lambda: tensor([[]] * 20, torch.int32), ValueError),
        ("latent_attention_step", "scale", lambda: None, TypeError),
        ("top_k_top_p", "scores", lambda: randn(20, 0), ValueError),
        ("top_k_top_p", "top_k", lambda: -1, ValueError),
        ("top_k_top_p", "top_k", lambda: 2.0, TypeError),
        ("top_k_top_p", "top_p", lambda: 1.5, ValueError),
        ("top_k_top_p", "top_p", lambda: math.nan, ValueError),
        ("top_k_top_p", "min_tokens_to_keep", lambda: 0, ValueError),
        ("repetition_penalty", "ids", lambda: randn(20, 4), TypeError),
        ("repetition_penalty", "penalty", lambda: 0.0, ValueError),
        ("choose_tokens", "delays", lambda: randn(20, 8), ValueError),
        ("choose_tokens", "delays", lambda: None, ValueError),
        ("choose_tokens", "temperature", lambda: 0.0, ValueError),
        ("choose_tokens", "top_k", lambda: -1, ValueError),
        ("choose_tokens", "top_p", lambda: 1.5, ValueError),
        ("choose_tokens", "min_p", lambda: -0.1, ValueError),
        ("fused_moe", "w1", lambda: randn(6, 63, 96), ValueError),
        ("fused_moe", "w2", lambda: randn(6, 32, 96), ValueError),
    ],
)
def test_the_error_names_the_argument(name, argument, make, error):
    op, arguments = named_call(name)
    with pytest.raises(error, match=rf"^{argument}: expected"):
        op(**{**arguments, argument: make()}, backend=under_test())


def test_heads_that_do_not_divide():
    op, arguments = named_call("attention")
    with pytest.raises(ValueError, match="k: expected a number of heads that divides"):
        op(**{**arguments, "k": randn(2, 3, 20, 96), "v": randn(2, 3, 20, 96)})


def test_a_head_dim_past_the_limit_is_declined():
    op, _ = named_call("attention")
    with pytest.raises(NotImplementedError, match="up to 512"):
        op(*[randn(1, 1, 2, 520)] * 3, backend=under_test())
