"""Reading a whole model for the engine, and telling whether it is still the one that a graph was made for."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tilegym._originals import is_checked
from tilegym._torch_internals import has_global_hooks
from tilegym.backend.op import registry
from tilegym.backend.selector import AUTO, BUILT_IN, get_current_backend
from tilegym.engine.feed_forward import Experts
from tilegym.engine.layers import Decoder
from tilegym.transformers.families import family_of
from tilegym.transformers.generation import lora
from tilegym.transformers.generation.obstacles import (
    PATCH_AGAIN,
    RESTORE_CODE,
    Obstacle,
    check_attachments,
    check_code,
    may_have_attachments,
)
from tilegym.transformers.generation.reader import ONE_KIND, Reader
from tilegym.transformers.quantizers import libraries, unpacking

CHECKED_CLASSES = "_tilegym_checked_classes"  # on the model: the digests of all its modules' code at the self-check

_LOOP_METHODS = ("_sample", "_prefill", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_TOWERS = ("vision_tower", "audio_tower", "visual")  # the engine never stands in for them, so any code may be there
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class Traits(NamedTuple):
    """What a call has to know of a model. Unlike a `Decoder`, it keeps no weight alive."""

    vocabulary: int
    rope_scaling: str | None
    drops_cache_after: int | None
    takes_embeddings: bool
    latent_width: int | None  # of latent attention, whose pages also hold a rotary key
    caches_pairs_apart: bool  # transformers' cache has that key's even features and then its odd ones
    mlp_width: int
    has_derived_tensors: bool
    has_open_prefix: bool
    has_streams: bool

    @property
    def recomputes_after(self) -> int | None:
        """With any other RoPE, the new cache would equal the one that was dropped."""
        return self.drops_cache_after if self.rope_scaling == "longrope" else None

    @classmethod
    def of(cls, model: Any, decoder: Decoder) -> "Traits":
        family = family_of(model)
        latent_norm = getattr(decoder.layers[0].mixer, "kv_norm", None)
        mlp = max((x.mlp.up.weight.out_features for x in decoder.layers if not isinstance(x.mlp, Experts)), default=0)
        layout = (latent_norm and len(latent_norm.weight), family.caches_pairs_apart, mlp)
        return cls(
            decoder.vocabulary,
            decoder.rope_scaling,
            family.drops_cache_after(model.config),
            decoder.layer_inputs is None,
            *layout,
            decoder.has_derived_tensors,
            decoder.has_open_prefix,
            decoder.streams is not None,
        )


def read_decoder(model: Any) -> Decoder:
    """Raises an `Obstacle` unless the engine would compute what the model does."""
    family = family_of(model)
    if has_global_hooks():
        raise Obstacle("there is a hook on all modules", "remove the hook")
    try:
        read = Reader(model, family.has)
        for name in _LOOP_METHODS:
            read.check_method(model, name)
        decoder = family.read_decoder(read)
        modules = modules_of(model, but=map(model.model._modules.get, _TOWERS))
    except AttributeError as error:
        raise Obstacle(f"its modules are not laid out as transformers has them: {error}", RESTORE_CODE) from error
    for module in filter(may_have_attachments, modules):
        is_understood = lora.is_choice_hook if lora.is_layer(module) else unpacking.is_held
        check_attachments(functools.partial(read.name, module), module, is_understood)
    for kind in dict.fromkeys(map(type, modules)):
        if not (lora.is_known_code(kind) or libraries.is_known_code(kind)):
            check_code(kind)
        if family.modeling == kind.__module__ and not is_checked(kind, vars(model).get(CHECKED_CLASSES, "")):
            raise Obstacle(f"the code of {kind.__name__} has changed since the self-check", PATCH_AGAIN)
    if read.dtype not in _DTYPES or read.device.type not in ("cuda", "cpu"):
        raise Obstacle(f"the weights are {read.dtype} on {read.device.type}", ONE_KIND)
    if (backend := get_current_backend()) not in (AUTO, *BUILT_IN):
        raise Obstacle(f"the backend {backend!r} is not known to replay in a CUDA graph", "choose a built-in backend")
    return decoder._replace(has_derived_tensors=read.has_derived_tensors, has_open_prefix=family.has_open_prefix)


def fingerprint(decoder: tuple[Any, ...]) -> object:
    """All that a graph has baked in. It reads weights by address, so it does see a change made in place."""
    dispatch = (get_current_backend(), *(op.ranking for op in registry.values()))
    return _describe(decoder, []), dispatch, torch.backends.cuda.matmul.fp32_precision


def tensors_in(record: tuple[Any, ...]) -> Iterator[Tensor]:
    for value in record:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple):
            yield from tensors_in(value)


def modules_of(model: nn.Module, but: Iterable[nn.Module | None] = ()) -> list[nn.Module]:
    """Several times quicker than `model.modules()`, which builds their names."""
    modules, seen = [model], {None, model, *but}
    for module in modules:
        for child in module._modules.values():
            if child not in seen:
                seen.add(child)
                modules.append(child)  # type: ignore[arg-type]
    return modules


def _describe(record: tuple[Any, ...], facts: list[object]) -> list[object]:
    """What a function in it reads is described beside it, in `closed_over`."""
    for value in record:
        if isinstance(value, tuple):
            facts.append(len(value))
            _describe(value, facts)
        elif isinstance(value, Tensor):
            facts += (value.data_ptr(), value.shape, value.stride(), value.dtype)
        elif not callable(value) or isinstance(value, type):
            facts.append(value)
    return facts
