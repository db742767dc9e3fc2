"""`use_mtp`: the checkpoint's own layer for multi-token prediction drafts. transformers loads it, and runs it eagerly.

From each hidden state of the model, and the token that was chosen from it, that layer guesses the token after.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers.cache_utils import MtpCache
from transformers.modeling_layers import MtpModel

from tilegym.engine.drafts.checker import Checker
from tilegym.engine.drafts.choice import Choice
from tilegym.engine.drafts.costs import Costs
from tilegym.engine.drafts.drafter import Drafter
from tilegym.engine.drafts.tape import Tape
from tilegym.transformers.generation.obstacles import Obstacle
from tilegym.transformers.generation.request import Request
from tilegym.transformers.generation.rows import Result
from tilegym.transformers.generation.sources import Source, prompts_of
from tilegym.transformers.generation.state import Engine


def read_mtp(model: Any, engine: Engine, embeddings: Tensor | None) -> Source:
    if (layers := getattr(model.config.get_text_config(), "num_mtp_layers", None)) != 1:
        raise Obstacle(f"the engine takes one MTP layer, and the model has {layers or 0}", "leave out use_mtp")
    if embeddings is not None:
        raise Obstacle("the MTP layer would have to read inputs_embeds", "pass input_ids")
    decoder = engine.verify()
    last = Costs.of(decoder._replace(layers=decoder.layers[-1:]), engine.runner.memory, 0)
    weight_bytes = int(last.weight_bytes + last.expert_share * last.expert_bytes)
    return _Mtp(1, False, model, Costs.eager(engine.runner.device, 1, weight_bytes))


@dataclass
class _Mtp(Source):
    model: Any
    costs: Costs
    reads_the_prompts_hidden: ClassVar[bool] = True

    def cost(self, request: Request, count: int) -> float:
        return count * len(request.mask) * self.costs.step(1, 1)

    def drafter(self, request: Request, first: Result, checker: Checker, widest: int) -> Drafter:
        assert first.last_hidden is not None
        kept = request.mask[:, request.new].clone()
        kept[:, -1] = True  # as in `prompts_of`
        hidden = [own[columns] for own, columns in zip(first.last_hidden, kept, strict=True)]
        layer = MtpModel.from_pretrained(self.model, device_map={"": checker.runner.device})
        return _MtpDrafter(layer, prompts_of(request), request.input_ids.shape[1], hidden)


class _MtpDrafter(Drafter):
    """Each row has a cache of its own. It only ever reads accepted tokens, so it has nothing to undo."""

    needs_the_text = reads_hidden = True

    def __init__(self, layer: Any, prompts: list[list[int]], columns: int, hidden: list[Tensor]) -> None:
        self._layer, self._prompts, self._columns = layer, prompts, columns
        self._caches = [MtpCache(config=layer.config) for _ in prompts]
        self._unread = [[own] for own in hidden]
        self._checks: list[tuple[Tensor, Tensor]] = []  # since the last draft

    def follow(self, hidden: Tensor, counts: Tensor) -> None:
        self._checks.append((hidden.clone(), counts))

    def draft(self, tape: Tape, count: int, choose: Choice) -> int:
        if not count:
            return 0
        for hidden, counts in self._checks:
            for unread, own, (accepted,) in zip(self._unread, hidden, counts.tolist(), strict=True):
                unread.append(own[:accepted])
        self._checks = []
        logits = [self._guess(row, tape) for row in range(len(tape.rows))]
        guessed = next(own for own in logits if own is not None)
        tape.write(0, choose(torch.cat([guessed if own is None else own for own in logits]))[0])
        return 1

    def _guess(self, row: int, tape: Tape) -> Tensor | None:
        """None for a row that has ended."""
        hidden, self._unread[row] = torch.cat(self._unread[row]), []
        if not len(hidden):
            return None
        text = self._prompts[row] + tape.rows[row][self._columns :]
        start = len(text) - len(hidden)
        ids, positions = torch.tensor([[text[start:]], [range(start, len(text))]], device=hidden.device)
        inputs = {"last_hidden_states": hidden[None], "attention_mask": torch.ones_like(ids), "position_ids": positions}
        return self._layer(input_ids=ids, **inputs, mtp_cache=self._caches[row])[1]
