"""An `assistant_model` as a drafter: on its own engine if it is patched, and otherwise through its `forward`."""

import contextlib
import dataclasses
import inspect
import numbers
from collections.abc import Iterator
from collections.abc import Sequence as Items
from typing import Any

import torch
from transformers import DynamicCache, GenerationConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from tilegym.engine.drafts.assistant import Assistant
from tilegym.engine.drafts.checker import Checker
from tilegym.engine.drafts.choice import Choice
from tilegym.engine.drafts.costs import Costs
from tilegym.engine.drafts.drafter import Drafter
from tilegym.engine.drafts.tape import Tape
from tilegym.transformers.generation.caches import layers_of
from tilegym.transformers.generation.gemma_assistant import GemmaAssistant, is_gemma_assistant
from tilegym.transformers.generation.lora import choices_of_rows
from tilegym.transformers.generation.obstacles import Obstacle
from tilegym.transformers.generation.prefill import without_checkpointing
from tilegym.transformers.generation.request import CACHE, Request
from tilegym.transformers.generation.rows import LONGEST_FORESEEN, Result
from tilegym.transformers.generation.sources import Source, prompts_of
from tilegym.transformers.generation.state import STATE, Engine, Stale, state_of_model

_MOST_PADDING = 512  # by which the sizes of one vocabulary may differ


@contextlib.contextmanager
def assisting(model: Any, own_engine: Engine, assistant: Any, config: Any, embeddings: Any) -> Iterator[Source]:
    assistant = assistant.get_base_model() if hasattr(assistant, "get_base_model") else assistant  # PEFT's
    sizes = [each.config.get_text_config().vocab_size for each in (model, assistant)]
    if max(sizes) - min(sizes) > _MOST_PADDING:
        raise Obstacle("the assistant has another vocabulary", "use one with the model's tokenizer")
    if assistant.config.is_encoder_decoder:
        raise Obstacle("the assistant has an encoder", "use a plain language model")
    lengths = _read_lengths(config, assistant.generation_config)
    if is_gemma_assistant(assistant):
        yield GemmaAssistant(*lengths, model, own_engine, assistant)
        return
    if embeddings is not None:
        raise Obstacle("the assistant would have to read inputs_embeds", "pass input_ids")
    with contextlib.ExitStack() as stack:
        engine = _borrow_engine(stack, assistant) if assistant.device == model.device else None
        if engine is not None:
            yield _OnItsEngine(*lengths, assistant, engine)
            return
        if not _keeps_only_keys_and_values(assistant):
            reason = "the assistant has recurrent layers or another kind of cache, and is not on the engine"
            raise Obstacle(reason, "use a patched assistant that the engine serves")
        with without_checkpointing(assistant):
            yield _ByItsForward(*lengths, assistant)


def _keeps_only_keys_and_values(model: Any) -> bool:
    """transformers 5.17 marks the models with a state of their own."""
    if getattr(model, "_is_stateful", False) or not model._supports_default_dynamic_cache():
        return False
    layers = layers_of(DynamicCache(config=model.config))
    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)


def _read_lengths(of_call: Any, of_assistant: Any) -> tuple[int, bool]:
    """The longest draft, and whether all are that long. transformers has filled the call's config with its defaults."""
    defaults = GenerationConfig._get_default_generation_params()

    def read(name: str) -> Any:
        own = getattr(of_call, name)
        return getattr(of_assistant, name) if own in (None, defaults[name]) else own

    name = "assistant_confidence_threshold"
    if read(name) not in (None, 0, defaults[name]):
        raise Obstacle(f"the engine does not take {name}", f"leave out {name}")
    longest = read("num_assistant_tokens")
    is_constant = longest is not None and read("num_assistant_tokens_schedule") == "constant"
    if longest is not None and not (isinstance(longest, numbers.Real) and 0 <= float(longest) < torch.inf):
        raise ValueError(f"num_assistant_tokens: expected a count, got {longest!r}")
    return int(defaults["num_assistant_tokens"] if longest is None else float(longest)), is_constant


def _borrow_engine(stack: contextlib.ExitStack, assistant: Any) -> Engine | None:
    if STATE not in vars(assistant):
        return None
    state = state_of_model(assistant)
    for is_last_try in (False, False, True):  # by the second, a kept engine has seen the model as it is now
        if is_last_try:
            state.idle = []
        try:
            with contextlib.ExitStack() as attempt:
                engine = attempt.enter_context(state.lend(assistant))
                engine.verify()
                if engine.traits.rope_scaling or engine.traits.has_open_prefix:
                    return None
                stack.push(attempt.pop_all())
                return engine
        except Stale:
            continue
        except Obstacle:
            break
    return None


@dataclasses.dataclass
class _OnItsEngine(Source):
    model: Any
    engine: Engine
    _costs: Costs | None = None

    def cost(self, request: Request, count: int) -> float:
        self._costs = self._costs or Costs.of(self.engine.verify(), self.engine.runner.memory, request.mask.shape[1])
        rows = len(request.mask)
        return count and self._costs.step(rows, 2) + (count - 1) * self._costs.step(rows, 1)

    def drafter(self, request: Request, first: Result, checker: Checker, widest: int) -> Drafter:
        runner, prompts = self.engine.runner, prompts_of(request)
        state_of_model(self.model).compile_for(runner, [len(prompts), 2 * len(prompts)])
        lengths = [len(prompt) + 2 * widest for prompt in prompts]
        runner.longest = max(lengths) + min(request.steps, LONGEST_FORESEEN)
        runner.memory.expect(lengths, [length + request.steps for length in lengths])
        sequences = [runner.memory.new_sequence() for _ in prompts]
        for sequence, adapter in zip(sequences, choices_of_rows(self.model) or (), strict=False):
            sequence.adapter = adapter
        for sequence in sequences:  # so that its slots grow once, before there is a graph to lose
            sequence.reserve_draft(2 * widest + 1)
        own = Checker(runner, sequences, [0] * len(prompts), self.engine.traits.vocabulary)
        return Assistant(own, prompts, request.input_ids.shape[1])


@dataclasses.dataclass
class _ByItsForward(Source):
    model: Any
    _costs: Costs | None = None

    def cost(self, request: Request, count: int) -> float:
        if self._costs is None:
            layers = self.model.config.get_text_config().num_hidden_layers
            self._costs = Costs.eager(self.model.device, layers, sum(x.nbytes for x in self.model.parameters()))
        return count * len(request.mask) * self._costs.step(1, 1)

    def drafter(self, request: Request, first: Result, checker: Checker, widest: int) -> Drafter:
        return _EagerAssistant(self.model, prompts_of(request), request.input_ids.shape[1], request.steps)


class _EagerAssistant(Drafter):
    """Each row has a cache of its own, as transformers' cannot drop a different count from each."""

    needs_the_text = True

    def __init__(self, model: Any, prompts: list[list[int]], columns: int, steps: int) -> None:
        self._model, self._prompts, self._columns, self._steps = model, prompts, columns, steps
        self._caches = [DynamicCache() for _ in prompts]  # with no config, a sliding layer keeps all that it is given
        self._lengths = [0] * len(prompts)  # of the texts, at the last draft
        self._options = {"logits_to_keep": 1} if model._supports_logits_to_keep() else {}
        # Left to itself, a Qwen-VL would shift its positions by the pictures of its last call.
        self._takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        self._last_token = model.config.get_text_config().vocab_size - 1

    def draft(self, tape: Tape, count: int, choose: Choice) -> int:
        if not count:
            return 0
        texts = [prompt + row[self._columns :] for prompt, row in zip(self._prompts, tape.rows, strict=True)]
        self._lengths = list(map(len, texts))
        tokens: Any = [text[cache.get_seq_length() :] for text, cache in zip(texts, self._caches, strict=True)]
        for place in range(count):
            logits = list(map(self._logits_after, tokens, self._caches, self._prompts))
            if (guessed := next((own for own in logits if own is not None), None)) is None:
                return place
            whole = torch.cat([guessed if own is None else own for own in logits])
            tokens, _ = choose(whole.to(tape.tokens.device), place)
            tape.write(place, tokens)
        return count

    def accept(self, counts: Items[int]) -> None:
        for cache, length, count in zip(self._caches, self._lengths, counts, strict=True):
            if (wrong := cache.get_seq_length() - (length + count - 1)) > 0:
                cache.crop(-wrong)

    def _logits_after(self, tokens: Any, cache: DynamicCache, prompt: list[int]) -> Any:
        """None past the length limit, where a table of learned positions may end."""
        start = cache.get_seq_length()
        if (stop := start + len(tokens)) >= len(prompt) + self._steps:
            return None
        ids = torch.as_tensor(tokens, device=self._model.device).clamp(0, self._last_token)[None]
        options: dict[str, Any] = {CACHE: cache, **self._options}
        if self._takes_positions:
            options["position_ids"] = torch.arange(start, stop, device=ids.device)[None]
        return self._model(ids, use_cache=True, return_dict=True, **options).logits[:, -1:]
