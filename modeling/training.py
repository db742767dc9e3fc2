"""What the programs that train share: text in batches, and a plain training loop."""

from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import get_cosine_schedule_with_warmup


def read_text(path: Path | None) -> str:
    """By default Python's language reference, which comes with Python."""
    return "\n".join(topics.values()) if path is None else path.read_text(encoding="utf-8-sig")


def random_batches(tokens: Tensor, steps: int, batch: int, length: int) -> Tensor:
    """`[steps, batch, length]` runs of the tokens, the same on every call."""
    if len(tokens) < length:
        raise ValueError(f"the text has {len(tokens)} tokens, fewer than one row of {length}")
    starts = torch.randint(len(tokens) - length + 1, (steps, batch, 1), generator=torch.Generator().manual_seed(0))
    return tokens[starts + torch.arange(length)]


def train(model: Any, batches: Tensor, learning_rate: float) -> Iterator[float]:
    """Yields each step's loss. On a GPU the passes run under bf16 autocast."""
    model.train()
    on_gpu = model.device.type == "cuda"
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    for tokens in batches.to(model.device):
        with torch.autocast("cuda", torch.bfloat16, enabled=on_gpu):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        yield loss.item()
