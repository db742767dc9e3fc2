from typing import Any

import torch
from torch import Tensor

from tilegym.transformers.generation.graphs import drawing


def sped_up(processors: Any) -> Any:
    return processors


def draw(scores: Tensor) -> Tensor:
    with drawing:
        return torch.multinomial(scores.softmax(-1), 1).squeeze(1)
