"""Benchmarks of a whole model's forward and backward pass, in time and in memory."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilegym.bench.contest import Baseline, Contest, Function
from tilegym.bench.models import load_model, random_inputs, twin, under_liger
from tilegym.bench.timer import Batch
from tilegym.transformers import patch

BATCH, LENGTH = 4, 2048
IMAGE_SIDE = 32  # in tokens: 896 pixels
IMAGES_ROW = f"model/Qwen2.5-VL-3B-train-images-{BATCH}x{LENGTH}"

# By row: the shape, and how many of its layers.
ROWS = {
    f"model/Qwen2.5-1.5B-train-{BATCH}x{LENGTH}": ("Qwen2.5-1.5B", None),
    f"model/Gemma2-2B-train-{BATCH}x{LENGTH}": ("Gemma2-2B", None),
    f"model/Qwen3-30B-A3B-4-layers-train-{BATCH}x{LENGTH}": ("Qwen3-30B-A3B", 4),
    IMAGES_ROW: ("Qwen2.5-VL-3B", None),
}

Inputs = dict[str, Tensor]


def training_contest(row: str) -> Contest:
    name, layers = ROWS[row]
    stock = load_model(name, None, **({} if layers is None else {"num_hidden_layers": layers})).train()
    inputs, weights = random_inputs(stock, BATCH, LENGTH, IMAGE_SIDE * (row == IMAGES_ROW)), list(stock.parameters())
    peers: dict[str, Callable[[], Function | Baseline]] = {
        "torch.compile": lambda: _compiled_by_layer(_as_peer(stock)),
        "liger": lambda: _loss_of(under_liger(_as_peer(stock), fused_loss=True)),
    }

    def step(loss_of: Function) -> tuple[Tensor, ...]:
        return _step(loss_of, inputs, weights)

    return Contest(
        row,
        "auto",
        _loss_of(patch(twin(stock))),
        {"liger": peers["liger"]} if row == IMAGES_ROW else peers,
        step,
        exact=_row_by_row(copy.deepcopy(stock).float(), inputs),
        pytorch=_row_by_row(stock, inputs),
        batch_of=lambda loss_of: Batch(functools.partial(step, loss_of), 1),
        rounds=10,
        resident_bytes=sum(weight.nbytes for weight in weights),
    )


def _step(loss_of: Function, inputs: Inputs, weights: list[Tensor]) -> tuple[Tensor, ...]:
    """The loss, and of all the gradients those of the first layer's first weight and of the last layer's last."""
    with torch.enable_grad():
        loss = loss_of(inputs)
    gradients = torch.autograd.grad(loss, weights)
    matrices = [gradient for gradient in gradients[1:-1] if gradient.ndim > 1]
    return matrices[0], matrices[-1], loss.detach()


def _row_by_row(model: Any, inputs: Inputs) -> tuple[Tensor, ...]:
    """The stock model cannot hold a whole batch in fp32."""
    each = ({name: x.chunk(BATCH)[row] for name, x in inputs.items()} for row in range(BATCH))
    rows = [_step(_loss_of(model), row, list(model.parameters())) for row in each]
    return tuple(torch.stack(parts).float().mean(0).to(parts[0].dtype) for parts in zip(*rows, strict=True))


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
