"""Loading a model to measure, and the contest of a whole patched model."""

import copy
import functools
import importlib
from typing import Any
from unittest import mock

import torch

from tilegym.bench.contest import Contest, Function
from tilegym.bench.timer import Batch
from tilegym.cases.models import SHAPES
from tilegym.transformers import patch

PREFILL_ROW = "model/Qwen2-7B-prefill-4x2048"


def load_config(name: str, **changes: Any) -> Any:
    from transformers import AutoConfig

    if name in SHAPES:
        return AutoConfig.for_model(**SHAPES[name] | changes)
    return AutoConfig.from_pretrained(name, trust_remote_code=False, **changes)


def load_model(name: str, dtype: torch.dtype | None = None, **config: Any) -> Any:
    """A Hub name, a folder, or a key of `SHAPES` for random weights: on the GPU in bf16, or else on the CPU in fp32."""
    from transformers import AutoModelForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = dtype or (torch.bfloat16 if device == "cuda" else torch.float32)
    if name in SHAPES:
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(load_config(name, **config), dtype=dtype)
    else:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False, **config).to(device)
    if getattr(model.config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # SDPA would drop the softcap, and be no reference
    return model.eval()


def prefill_contest() -> Contest:
    stock = load_model("Qwen2-7B")
    tokens = torch.randint(stock.config.vocab_size, (4, 2048), device="cuda")

    def prefill(model: Function) -> torch.Tensor:
        return model(tokens, logits_to_keep=1).logits

    layers = sum(weight.numel() for weight in stock.model.layers.parameters())
    attention = stock.config.num_hidden_layers * stock.config.hidden_size * tokens.shape[1]
    return Contest(
        PREFILL_ROW,
        "auto",
        patch(twin(stock)),
        {"stock": lambda: stock, "liger": lambda: under_liger(twin(stock), fused_loss=False)},
        prefill,
        exact=prefill(copy.deepcopy(stock).float()),
        pytorch=prefill(stock),
        batch_of=lambda model: Batch(functools.partial(prefill, model), 1),
        rounds=10,
        flops=2 * tokens.numel() * (layers + attention),
    )


def twin(model: Any) -> Any:
    """A copy that shares the weights."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def under_liger(model: Any, fused_loss: bool) -> Function:
    """Liger also rebinds names for every model of the family. Here they hold only while this one runs."""
    apply = getattr(
        importlib.import_module("liger_kernel.transformers"), f"apply_liger_kernel_to_{model.config.model_type}"
    )
    names = vars(importlib.import_module(type(model).__module__))
    with mock.patch.dict(names):
        apply(model=model, fused_linear_cross_entropy=fused_loss)
        with_liger = dict(names)
    return mock.patch.dict(names, with_liger)(model.forward)
