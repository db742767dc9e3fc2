"""What the programs that train share: text in batches, adapters, and a plain training loop."""

import importlib
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, get_cosine_schedule_with_warmup


def read_text(path: Path | None) -> str:
    """By default Python's language reference, which comes with Python."""
    return "\n".join(topics.values()) if path is None else path.read_text(encoding="utf-8-sig")


def random_batches(tokens: Tensor, steps: int, batch: int, length: int) -> Tensor:
    """`[steps, batch, length]` runs of the tokens, the same on every call."""
    if len(tokens) < length:
        raise ValueError(f"the text has {len(tokens)} tokens, fewer than one row of {length}")
    starts = torch.randint(len(tokens) - length + 1, (steps, batch, 1), generator=torch.Generator().manual_seed(0))
    return tokens[starts + torch.arange(length)]


def load_in_nf4(name: str) -> Any:
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    options = {"dtype": dtype, "device_map": device, "trust_remote_code": False}
    return AutoModelForCausalLM.from_pretrained(name, quantization_config=nf4, **options)


def with_lora(model: Any, rank: int) -> Any:
    peft = importlib.import_module("peft")  # which the other programs do without
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config)


def train(model: Any, batches: Tensor, learning_rate: float) -> Iterator[float]:
    """Yields each step's loss. On a GPU the passes run under bf16 autocast."""
    model.train()
    on_gpu = model.device.type == "cuda"
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, learning_rate, fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    for tokens in batches.to(model.device):
        with torch.autocast("cuda", torch.bfloat16, enabled=on_gpu):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        yield loss.item()
