"""What transformers hands its token loop, and whether the engine can do exactly that."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache
from transformers.generation import GenerateDecoderOnlyOutput, MaxLengthCriteria

from tilegym._torch_internals import is_traced
from tilegym.transformers.generation.caches import check_cache
from tilegym.transformers.generation.callers import Brought, has_callers_code
from tilegym.transformers.generation.lora import choices_of_rows
from tilegym.transformers.generation.obstacles import Obstacle
from tilegym.transformers.generation.state import Engine

# transformers renamed it after 5.17.
CACHE = "cache" if "cache" in GenerateDecoderOnlyOutput.__dataclass_fields__ else "past_key_values"

_UNDERSTOOD = {CACHE, "attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep"}
_UNDERSTOOD |= {"tokenizer", "output_hidden_states"}
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_PICTURES = ("pixel_values", "pixel_values_videos", "image_position_ids", "image_grid_thw", "video_grid_thw")
_SOUNDS = ("input_features", "input_features_mask")
_OF_PICTURES = ("image_sizes", "second_per_grid_ts", "video_position_ids", "num_frames_per_video")
_OF_THE_PROMPT = {*_TOKEN_TYPES, *_PICTURES, *_SOUNDS, *_OF_PICTURES, "mm_encoder_outputs"}
_IDLE_IF_FALSE = {"output_attentions", "output_router_logits"}
_LONGEST = 2**30  # tokens


@dataclass(frozen=True)
class Request:
    input_ids: Tensor
    processors: Any
    criteria: Any
    config: Any
    streamer: Any
    model_kwargs: dict[str, Any]
    steps: int  # the most that can follow the prefill
    cached: int  # columns of the mask
    mask: Tensor  # on the host, like the positions: true where a cached or new token is no padding
    positions: Tensor  # `[kinds,B,N]`, for at least the new tokens. Only pictures make the kinds differ
    adapters: list[int] | None  # each row's own, if it has one
    changeable: frozenset[int]  # by `id`, the processors and criteria that have to be called as they are
    keeps_last_hidden: bool = False  # of the prompt's tokens, for a drafter

    @property
    def cache(self) -> Any:
        return self.model_kwargs[CACHE]

    @property
    def new(self) -> slice:
        """The columns that are not cached. It counts from the end, as an input may or may not include the others."""
        return slice(self.cached - self.mask.shape[1], None)

    @property
    def embeddings(self) -> Tensor | None:
        return self.model_kwargs.get("inputs_embeds")

    @property
    def has_own_cache(self) -> bool:
        return getattr(self.cache, "_is_user_defined", False)

    @property
    def shows_cache(self) -> bool:
        return self.config.return_dict_in_generate or self.has_own_cache

    @property
    def keeps_hidden(self) -> bool:
        return bool(self.config.return_dict_in_generate and self.config.output_hidden_states)

    @property
    def has_pictures(self) -> bool:
        given = self.model_kwargs
        pictures = (*map(given.get, _PICTURES + _SOUNDS), *(given.get("mm_encoder_outputs") or {}).values())
        types = (x for x in map(given.get, _TOKEN_TYPES) if x is not None)
        return any(x is not None for x in pictures) or any(x[:, self.new].any() for x in types)

    @property
    def runs_callers_code(self) -> bool:
        """Whether code that is not transformers' runs between the steps."""
        return has_callers_code(*self.processors, *self.criteria, self.streamer)

    @property
    def shows_ids(self) -> bool:
        """Whether such code is handed the ids, which it may keep or change."""
        return has_callers_code(*self.processors, *self.criteria)

    @property
    def first_chunks_end(self) -> int:
        """The largest position that RoPE is asked for first."""
        return int(self.positions[..., self.new][..., : self.config.prefill_chunk_size].max())

    def has_passed(self, length: int | None) -> bool:
        """Whether the prompt takes the text past this length."""
        return length is not None and self.cached <= length < self.input_ids.shape[1]

    def passes(self, length: int | None) -> bool:
        """Whether the text may grow past this length while decoding."""
        return length is not None and self.input_ids.shape[1] <= length < self.input_ids.shape[1] + self.steps


def read_request(
    model: Any,
    engine: Engine,
    brought: Brought,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **model_kwargs: Any,
) -> Request:
    """After the first three, it takes the arguments of transformers' `_sample`."""
    is_trained = model.training or hasattr(model, "_require_grads_hooks")  # which checkpointing leaves behind
    if is_trained and not model_kwargs.get("use_cache") and model_kwargs.get(CACHE) is None:
        # Trainers switch it off only because transformers' loop cannot keep one under checkpointing.
        model_kwargs |= {"use_cache": True, CACHE: DynamicCache(config=model.config.get_text_config())}
    config, rows = generation_config, input_ids.shape[0]
    _check_modes(engine.runner.device.type, engine.runner.dtype)
    _check_options(config, synced_gpus, model_kwargs)
    changeable = brought.changeable(*logits_processor, *stopping_criteria, streamer)
    limits = [x.max_length for x in stopping_criteria if type(x) is MaxLengthCriteria and id(x) not in changeable]
    steps = max(math.ceil(min([_LONGEST, *limits])) - input_ids.shape[1] - 1, 0)  # a limit may be any kind of number
    given = (input_ids if model_kwargs.get("inputs_embeds") is None else model_kwargs["inputs_embeds"]).shape[1]
    cache = model_kwargs[CACHE]
    cached = int(cache.get_seq_length())
    mask = _read_mask(model_kwargs, config, rows, given, cached)
    positions = _read_positions(model_kwargs.get("position_ids"), rows, cached, mask.shape[1])
    check_cache(cache, engine.runner.memory, mask, steps)
    parts = (logits_processor, stopping_criteria, config, streamer, model_kwargs)
    request = Request(input_ids, *parts, steps, cached, mask, positions, choices_of_rows(model), changeable)
    if request.adapters is not None and len(request.adapters) != rows:
        raise Obstacle("adapter_names does not have a name for each row", "give it one for each")
    if request.keeps_hidden and engine.traits.has_streams:
        raise Obstacle("the hidden states of several residual streams are asked for", "leave out output_hidden_states")

    limit, has_all_tokens = engine.traits.recomputes_after, input_ids.shape[1] == positions.shape[2] == mask.shape[1]
    can_recompute = has_all_tokens and not request.keeps_hidden
    if (request.passes(limit) and not can_recompute) or (cached and request.has_passed(limit)):
        raise new_cache_obstacle(limit)
    return request


def new_cache_obstacle(limit: int | None) -> Obstacle:
    remedy = "pass the whole text as ids, padded on the left, with no cache and no hidden states"
    return Obstacle(f"the model starts a new cache after {limit} tokens", remedy)


def _check_modes(device: str, dtype: torch.dtype) -> None:
    if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != dtype:
        raise Obstacle("autocast is on, and the weights have another dtype", "call it outside torch.autocast")
    if is_traced():
        raise Obstacle("PyTorch is tracing", "call it outside torch.compile and dispatch modes")


def _check_options(config: Any, synced_gpus: bool, model_kwargs: dict[str, Any]) -> None:
    if synced_gpus:
        raise Obstacle("synced_gpus is on", "pass synced_gpus=False")
    if config.is_assistant:
        raise Obstacle("the model is another's assistant", "generate without an assistant")
    if config.output_attentions:
        raise Obstacle("attentions are asked for", "leave out output_attentions")
    if config.output_hidden_states not in (None, False, True):
        raise Obstacle("only some hidden states are asked for", "pass output_hidden_states=True")
    if not model_kwargs.get("use_cache") or model_kwargs.get(CACHE) is None:
        raise Obstacle("use_cache is off", "pass use_cache=True")
    for name in model_kwargs.keys() - _UNDERSTOOD - _OF_THE_PROMPT:
        if model_kwargs[name] is not None and not (model_kwargs[name] is False and name in _IDLE_IF_FALSE):
            raise Obstacle(f"the engine does not take {name}", f"leave out {name}")


def _read_mask(model_kwargs: dict[str, Any], config: Any, rows: int, given: int, cached: int) -> Tensor:
    """The `given` tokens either include the `cached` ones or follow them. Newer transformers drops a mask of ones."""
    mask = model_kwargs.get("attention_mask")
    if mask is None:
        mask = torch.ones((rows, getattr(config, "_mask_length", cached + given)), dtype=torch.bool, device="cpu")
    shapes = (
        [(rows, given)] if model_kwargs.get("inputs_embeds") is not None else [(rows, given), (rows, cached + given)]
    )
    if mask.shape not in shapes or mask.shape[1] <= cached:
        raise Obstacle("attention_mask does not have a column for each token", "give it one for the cached tokens too")
    mask = mask.cpu() != 0
    if not (rows and mask.any(1).all()):
        raise Obstacle("a prompt has no tokens", "leave it out")
    return mask


def _read_positions(position_ids: Tensor | None, rows: int, cached: int, columns: int) -> Tensor:
    positions = torch.arange(columns, device="cpu")[None] if position_ids is None else position_ids.cpu()
    positions = positions[None] if positions.ndim == 2 else positions[-3:]  # a fourth kind, the first, is not RoPE's
    is_whole = positions.ndim == 3 and positions.shape[1] in (1, rows) and positions.shape[2] >= columns - cached
    if not is_whole or positions.is_floating_point() or (positions[..., -1] != positions[0, :, -1]).any():
        raise Obstacle("position_ids do not end in one whole number for each row", "leave out position_ids")
    return positions.expand(-1, rows, -1)
