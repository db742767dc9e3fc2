"""EmbeddingGemma 2, an encoder with no head. The first EmbeddingGemma is a Gemma 3 whose attention is not causal."""

import importlib
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor, nn

from tilegym.engine.layers import Decoder
from tilegym.transformers.family import Family
from tilegym.transformers.generation.obstacles import NO_REMEDY, Obstacle
from tilegym.transformers.layers import olmo_norm

if TYPE_CHECKING:
    from tilegym.transformers.generation.reader import Reader


class EmbeddingGemma2(Family):
    name, prefix = "embedding_gemma2", "EmbeddingGemma2"
    norm = staticmethod(olmo_norm)
    lacks = ("residual", "masks")  # ours are compact only if they are causal
    is_multimodal, has_uniform_layers = True, False
    twin_sizes: ClassVar = {"hidden_size_per_layer_input": 16, "embedding_dim": 32}

    def head_for(self, model: nn.Module) -> tuple[type, Any]:
        attention: Any = self.modules(model, "Attention")[-1]
        return _Twin, attention.config

    def read_decoder(self, read: "Reader") -> Decoder:
        raise Obstacle("it is an encoder", NO_REMEDY)


class _Twin(nn.Module):
    """The encoder as the self-check expects a model: its embeddings take the place of logits."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config, self.lm_head = config, nn.Identity()
        self.model = importlib.import_module(FAMILY.modeling).EmbeddingGemma2TextModel(config)

    def forward(self, tokens: Tensor, **_: Any) -> SimpleNamespace:
        embeddings = self.model(tokens).last_hidden_state
        return SimpleNamespace(logits=embeddings, loss=embeddings.square().mean())


FAMILY = EmbeddingGemma2()
