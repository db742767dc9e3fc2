"""Benchmarks of a whole model's forward and backward pass, in time and in memory."""

import contextlib
import copy
import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from tilegym.bench.contest import Baseline, Contest, Function
from tilegym.bench.models import load_model, random_inputs, random_subject, twin, under_liger, with_lora
from tilegym.bench.timer import Batch
from tilegym.transformers import patch

IMAGE_SIDE = 32  # in tokens: 896 pixels


class Job(NamedTuple):
    shape: str
    batch: int = 4
    length: int = 2048
    peers: tuple[str, ...] = ("torch.compile", "liger")
    layers: int | None = None  # if not all
    has_images: bool = False
    lora_rank: int | None = None  # on every projection, in fp32 as PEFT makes them
    format_name: str | None = None
    autocasts: bool = False


ROWS = {
    "model/Qwen2.5-1.5B-train-4x2048": Job("Qwen2.5-1.5B"),
    "model/Gemma2-2B-train-4x2048": Job("Gemma2-2B"),
    "model/Qwen3-30B-A3B-4-layers-train-4x2048": Job("Qwen3-30B-A3B", layers=4),
    "model/Qwen2.5-VL-3B-train-images-4x2048": Job("Qwen2.5-VL-3B", peers=("liger",), has_images=True),
    "model/Qwen3.5-2B-train-2x2048": Job("Qwen3.5-2B", 2, peers=("fla",)),
    "model/Qwen2.5-1.5B-lora-2x2048": Job("Qwen2.5-1.5B", 2, lora_rank=16),
    "model/Qwen2.5-1.5B-lora-1x512": Job("Qwen2.5-1.5B", 1, 512, ("liger",), lora_rank=16),
    "model/Gemma2-2B-lora-r64-autocast-2x2048": Job("Gemma2-2B", 2, lora_rank=64, autocasts=True),
    "model/Qwen2-7B-nf4-lora-2x2048": Job("Qwen2-7B", 2, peers=("stock",), lora_rank=16, format_name="nf4"),
}

Inputs = dict[str, Tensor]


def training_contest(row: str) -> Contest:
    job = ROWS[row]
    stock = _load(job)
    inputs = random_inputs(stock, job.batch, job.length, IMAGE_SIDE * job.has_images)
    peers: dict[str, Callable[[], Function | Baseline]] = {
        "torch.compile": lambda: _compiled_by_layer(_as_peer(stock)),
        "liger": lambda: _loss_of(under_liger(_as_peer(stock), fused_loss=True)),
        "stock": lambda: _loss_of(stock),
        "fla": lambda: _with_fla(stock),
    }

    step = functools.partial(_step, inputs=inputs, weights=_trained(stock), autocasts=job.autocasts)
    with _without_fla(stock):
        exact = _row_by_row(_in_fp32(stock), inputs, autocasts=False)
        pytorch = _row_by_row(stock, inputs, job.autocasts)
    return Contest(
        row,
        "auto",
        _loss_of(patch(twin(stock))),
        {name: peers[name] for name in job.peers},
        step,
        exact=exact,
        pytorch=pytorch,
        batch_of=lambda loss_of: Batch(functools.partial(step, loss_of), 1),
        rounds=10,
        resident_bytes=sum(weight.nbytes for weight in stock.parameters()),
    )


def _load(job: Job) -> Any:
    if job.format_name is None:
        model = load_model(job.shape, None, **({} if job.layers is None else {"num_hidden_layers": job.layers}))
    else:
        model = random_subject(job.shape, job.format_name).load()
    return (model if job.lora_rank is None else with_lora(model, job.lora_rank).get_base_model()).train()


def _trained(model: Any) -> list[Tensor]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def _in_fp32(model: Any) -> Any:
    wide = nn.Module.float(copy.deepcopy(model))  # transformers' own method refuses a quantised model
    for layer in wide.modules():
        if hasattr(layer, "compute_dtype"):
            layer.compute_dtype = torch.float32
    return wide


def _step(loss_of: Function, inputs: Inputs, weights: list[Tensor], autocasts: bool) -> tuple[Tensor, ...]:
    """The loss, and of all the gradients those of the first layer's first weight and of the last layer's last."""
    with torch.enable_grad(), torch.autocast(weights[0].device.type, torch.bfloat16, enabled=autocasts):
        loss = loss_of(inputs)
    gradients = torch.autograd.grad(loss, weights)
    matrices = [gradient for gradient in gradients[1:-1] if gradient.ndim > 1]
    return matrices[0], matrices[-1], loss.detach()


def _row_by_row(model: Any, inputs: Inputs, autocasts: bool) -> tuple[Tensor, ...]:
    """The stock model cannot hold a whole batch in fp32."""
    batch = len(inputs["input_ids"])
    each = ({name: x.chunk(batch)[row] for name, x in inputs.items()} for row in range(batch))
    rows = [_step(_loss_of(model), row, _trained(model), autocasts) for row in each]
    return tuple(torch.stack(parts).float().mean(0).to(parts[0].dtype) for parts in zip(*rows, strict=True))


def _with_fla(stock: Any) -> Function:
    """The stock model runs on flash-linear-attention wherever that can be imported."""
    importlib.import_module("fla.ops.gated_delta_rule")
    return _loss_of(stock)


def _without_fla(stock: Any) -> contextlib.AbstractContextManager[Any]:
    """For the results that ours is checked against. It rounds fp32 to TF32, and on Hopper it may refuse to train."""
    home, name = inspect.getmodule(type(stock)), "torch_chunk_gated_delta_rule"
    function = getattr(home, name, None)
    return contextlib.nullcontext() if function is None else mock.patch.object(home, name, inspect.unwrap(function))


def _loss_of(model: Function) -> Function:
    return lambda inputs: model(**inputs, labels=inputs["input_ids"], use_cache=False).loss


def _as_peer(stock: Any) -> Any:
    model = twin(stock)
    if getattr(model.config, "attn_logit_softcapping", None):
        model.set_attn_implementation("flex_attention")  # the only fused attention of PyTorch's that has the softcap
    return model


def _compiled_by_layer(model: Any) -> Function:
    torch.compiler.reset()
    for layer in model.model.layers:
        layer.compile()
    softcap = getattr(model.config, "final_logit_softcapping", None)

    @torch.compile
    def loss(hidden_states: Tensor, labels: Tensor) -> Tensor:
        logits = model.lm_head(hidden_states)
        logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
        return model.loss_function(logits, labels, model.config.vocab_size)

    return lambda inputs: loss(model.model(**inputs, use_cache=False).last_hidden_state, inputs["input_ids"])
