"""What transformers hands its token loop, and whether ours can do exactly that."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.generation import GenerateDecoderOnlyOutput, MaxLengthCriteria, PrefixConstrainedLogitsProcessor

from tilegym.backend.selector import AUTO, BUILT_IN, get_current_backend
from tilegym.backend.tracing import is_traced
from tilegym.transformers.generation.obstacles import Obstacle
from tilegym.transformers.generation.records import Decoder
from tilegym.transformers.generation.rings import layers_of

MAX_BATCH = 64

# transformers renamed it after 5.17.
CACHE = "cache" if "cache" in GenerateDecoderOnlyOutput.__dataclass_fields__ else "past_key_values"

_OF_EVERY_STEP = {CACHE, "attention_mask", "position_ids", "use_cache", "logits_to_keep"}
_OF_THE_PROMPT = {
    "inputs_embeds",
    "pixel_values",
    "mm_encoder_outputs",
    "token_type_ids",
    "mm_token_type_ids",
    "image_position_ids",
}
_OF_THE_CRITERIA = {"tokenizer"}
_PLAIN_CACHE = "pass a DynamicCache or no cache, and no cache_implementation"
_IDLE_IF_FALSE = {"output_attentions", "output_hidden_states", "output_router_logits"}


@dataclass(frozen=True)
class Request:
    input_ids: Tensor
    processors: Any
    criteria: Any
    config: Any
    streamer: Any
    model_kwargs: dict[str, Any]
    steps: int  # the most that can follow the prefill
    pads: Tensor | None  # how many tokens on the left of each row are padding
    last_position_ids: Tensor | None

    @property
    def cache(self) -> Any:
        return self.model_kwargs[CACHE]

    @property
    def runs_callers_code(self) -> bool:
        """Whether code that is not transformers' runs between the steps."""
        kinds = {type(each) for each in (*self.processors, *self.criteria, self.streamer) if each is not None}
        is_foreign = any(not kind.__module__.startswith("transformers.") for kind in kinds)
        return is_foreign or PrefixConstrainedLogitsProcessor in kinds  # which calls the caller's function


def read_request(
    model: Any,
    decoder: Decoder,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **model_kwargs: Any,
) -> Request:
    """After the first two, it takes the arguments of transformers' `_sample`."""
    is_trained = model.training or hasattr(model, "_require_grads_hooks")  # which checkpointing leaves behind
    if is_trained and not model_kwargs.get("use_cache") and model_kwargs.get(CACHE) is None:
        # Trainers switch it off only because transformers' loop cannot keep one under checkpointing.
        model_kwargs |= {"use_cache": True, CACHE: DynamicCache(config=model.config.get_text_config())}
    config, cache, batch = generation_config, model_kwargs.get(CACHE), input_ids.shape[0]
    _check_modes(decoder.head.weight)
    if synced_gpus:
        raise Obstacle("synced_gpus is on", "pass synced_gpus=False")
    if config.is_assistant:
        raise Obstacle("the model is another's assistant", "generate without an assistant")
    if config.output_attentions or config.output_hidden_states:
        raise Obstacle(
            "attentions or hidden states are asked for", "leave out output_attentions and output_hidden_states"
        )
    if not 1 <= batch <= MAX_BATCH:
        raise Obstacle(f"the batch has {batch} rows, and the step takes 1 to {MAX_BATCH}", "split the batch")
    if not model_kwargs.get("use_cache") or cache is None:
        raise Obstacle("use_cache is off", "pass use_cache=True")
    _check_cache(cache, decoder.caches)
    if decoder.longest_prompt is not None and input_ids.shape[1] > decoder.longest_prompt:
        raise Obstacle(
            f"the model starts a new cache for a prompt of more than {decoder.longest_prompt} tokens",
            "shorten the prompt",
        )
    for name in model_kwargs.keys() - _OF_EVERY_STEP - _OF_THE_PROMPT - _OF_THE_CRITERIA:
        if model_kwargs[name] is not None and not (model_kwargs[name] is False and name in _IDLE_IF_FALSE):
            raise Obstacle(f"the step does not take {name}", f"leave out {name}")
    limits = [criterion.max_length for criterion in stopping_criteria if type(criterion) is MaxLengthCriteria]
    steps = max(min(limits, default=2**30) - input_ids.shape[1] - 1, 0)
    prompt = input_ids if model_kwargs.get("inputs_embeds") is None else model_kwargs["inputs_embeds"]
    pads = _left_padding(model_kwargs.get("attention_mask"), prompt.shape[1], cache.get_seq_length())
    position_ids = model_kwargs.get("position_ids")
    last = None if position_ids is None else position_ids[..., -1]
    return Request(input_ids, logits_processor, stopping_criteria, config, streamer, model_kwargs, steps, pads, last)


def _check_modes(weight: Tensor) -> None:
    device = weight.device.type
    if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != weight.dtype:
        raise Obstacle("autocast is on, and the weights have another dtype", "call it outside torch.autocast")
    if is_traced():
        raise Obstacle("PyTorch is tracing", "call it outside torch.compile and dispatch modes")
    if (backend := get_current_backend()) not in (AUTO, *BUILT_IN):
        raise Obstacle(f"the backend {backend!r} is not known to replay in a CUDA graph", "choose a built-in backend")


def _check_cache(cache: Any, layers: int) -> None:
    is_plain = type(cache) is DynamicCache and not cache.offloading and "update" not in vars(cache)
    if not is_plain or len(layers_of(cache)) not in (0, layers):
        raise Obstacle(
            f"the cache is a {type(cache).__name__}, and not a plain DynamicCache of this model", _PLAIN_CACHE
        )
    for layer in layers_of(cache):
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) or getattr(layer, "record_past", False):
            raise Obstacle(
                f"the cache has a {type(layer).__name__} that keeps its tokens in a way of its own", _PLAIN_CACHE
            )


def _left_padding(mask: Tensor | None, given: int, cached: int) -> Tensor | None:
    """The `given` tokens either include the `cached` ones or follow them."""
    if mask is None:
        return None
    if mask.ndim != 2 or not (mask.shape[1] == given > cached or mask.shape[1] == cached + given):
        raise Obstacle("attention_mask does not have a column for each token", "give it one for the cached tokens too")
    is_pad = mask == 0
    if (is_pad[:, 1:] & ~is_pad[:, :-1]).any():
        raise Obstacle("attention_mask has padding that is not on the left", "pad on the left")
    return is_pad.sum(1)
