"""A draft head, as Gemma 4's assistants are: a few narrow layers that attend to the model's own keys and values.

    last token --embed--.
                         >-- into -> layers -> norm --+-- head -> the next guess
    hidden state -------'                             '-- out  -> the hidden state that goes with it

It starts from the hidden state that the model chose the last token from. It stores nothing, and all its guesses have
that token's position, so it has no prompt to read and nothing to undo.
"""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from tilegym import ops
from tilegym.engine.batch import StepBatch
from tilegym.engine.drafts.checker import Checker
from tilegym.engine.drafts.choice import Choice
from tilegym.engine.drafts.drafter import Drafter
from tilegym.engine.drafts.tape import Tape
from tilegym.engine.layers import Decoder
from tilegym.engine.memory import Store
from tilegym.engine.mixers import Step
from tilegym.engine.step import forward
from tilegym.weights.norm import Norm
from tilegym.weights.projection import Projection


class Onlooker(NamedTuple):
    """A mixer that attends to the pages of another model's `layer`, and adds none."""

    q: Projection
    q_norm: Norm
    out: Projection
    layer: int
    scale: float
    window: int | None
    rope: int

    def stores(self, dtype: torch.dtype) -> list[Store]:
        return []

    def __call__(self, x: Tensor, norm: Norm | None, step: Step) -> Tensor:
        q = self.q_norm(self.q(x, norm).view(len(x), -1, len(self.q_norm.weight)))[:, :, None]
        cos, sin = (table[:, None] for table in step.ropes[self.rope])
        q, _ = ops.rope(q, q[:, :1], cos, sin, rotary_dim=cos.shape[2])
        keys, values = step.memory.tensor((self.layer, "kv")).unbind(1)
        cache = (keys, values, step.batch.pages[self.window].table, step.batch.lengths)
        return ops.paged_attention(q, *cache, causal=True, scale=self.scale, window=self.window).flatten(1)


class Clusters(NamedTuple):
    """A head that scores only the tokens in the best few clusters of the vocabulary."""

    members: Tensor  # `[clusters,size]`
    best: int
    embeddings: Tensor  # `[V,hidden]`

    def __call__(self, scores: Tensor, hidden: Tensor) -> Tensor:
        """From the clusters' scores to the tokens'."""
        tokens = self.members[scores.topk(self.best, sorted=False).indices].flatten(1).long()
        logits = (self.embeddings[tokens] @ hidden[:, :, None])[:, :, 0]
        return logits.new_full((len(logits), len(self.embeddings)), -torch.inf).scatter_(1, tokens, logits)


class Head(NamedTuple):
    into: Projection
    decoder: Decoder  # whose `embed` is the model's. With `clusters`, its head scores those
    out: Projection
    clusters: Clusters | None


class HeadDrafter(Drafter):
    reads_hidden = True

    def __init__(self, head: Head, name: Hashable, checker: Checker) -> None:
        """It runs on the model's `checker`. `name` stands for all that a graph bakes in of the head."""
        self._head, self._name, self._checker = head, name, checker
        self._hidden: Tensor | None = None  # until the first check

    def follow(self, hidden: Tensor, counts: Tensor) -> None:
        last = (counts - 1).clamp_(min=0)[:, :, None].expand(-1, 1, hidden.shape[2])
        self._hidden = hidden.gather(1, last)[:, 0]

    def draft(self, tape: Tape, count: int, choose: Choice) -> int:
        if self._hidden is None or not count:
            return 0
        runner, feeds, tokens, hidden = self._checker.runner, self._checker.feeds(), tape.read(-1, 0), self._hidden
        for place in range(count):
            logits, hidden = runner.run_widened(self._name, self._step, feeds, 1, tape.unseen, tokens, hidden)
            tokens, _ = choose(logits[:, None], place)
            tape.write(place, tokens)
        return count

    def _step(self, batch: StepBatch, tokens: Tensor, hidden: Tensor) -> list[Tensor]:
        into, decoder, out, clusters = self._head
        x = into(torch.cat((decoder.embed(tokens[:, 0].clamp(max=decoder.vocabulary - 1)), hidden), 1))
        logits, states = forward(decoder, batch, self._checker.runner.memory, x, [], True)
        return [logits if clusters is None else clusters(logits, states[:, -1]), out(states[:, -1])]
