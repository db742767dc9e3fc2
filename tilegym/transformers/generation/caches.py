"""Moving a transformers cache into the engine's memory and back.

    columns    0  1  2  3  4         tokens
    row 0      .  .  a  b  c   <->   a b c        a cache has a column for padding; a sequence has only tokens
    row 1      d  e  .  f  g   <->   d e f g

Both ways go a layer at a time, and free as they go, so that a large cache is never held twice.
"""

import functools
import itertools
import math
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import DynamicCache, LinearAttentionLayer, StaticCache, StaticLayer

from tilegym.engine.memory import Memory
from tilegym.engine.pages import PAGE, SCRATCH, PagePool
from tilegym.engine.pool import Key
from tilegym.engine.sequence import Sequence
from tilegym.transformers.generation.obstacles import Obstacle
from tilegym.transformers.generation.reading import Traits

_PAGED_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    StaticLayer,
    cache_utils.StaticSlidingWindowLayer,
)
_PLAIN_CACHE = "pass a DynamicCache, a StaticCache or no cache"


def layers_of(cache: Any) -> list[Any]:
    """Without the placeholders that newer transformers adds for the last layers, if those share another's keys."""
    return list(itertools.takewhile(lambda layer: type(layer).__name__ != "DummyLayer", cache.layers))


def check_cache(cache: Any, memory: Memory, mask: Tensor, steps: int) -> None:
    """Raises an `Obstacle` if transformers' result would depend on this cache's own ways, or on the padding."""
    is_plain = type(cache) in (DynamicCache, StaticCache) and not cache.offloading and "update" not in vars(cache)
    layers, pools = layers_of(cache), {layer: pool for (layer, _), pool in memory.pool_of.items()}
    if not is_plain or (len(layers) != len(pools) and (layers or memory.slot_pools)):
        raise Obstacle(f"the cache is a {type(cache).__name__}, and not a plain one of this model", _PLAIN_CACHE)
    rows, end = mask.shape[0], mask.shape[1] + steps
    for index, layer in enumerate(layers):
        pool = pools[index]
        kinds = _PAGED_LAYERS if isinstance(pool, PagePool) else (LinearAttentionLayer,)
        if type(layer) not in kinds or getattr(layer, "record_past", False):
            raise Obstacle(f"the cache has a {type(layer).__name__} that works in a way of its own", _PLAIN_CACHE)
        if not isinstance(pool, PagePool):
            continue
        if layer.keys is not None and layer.keys.ndim == 4 and len(layer.keys) != rows:
            raise Obstacle(f"the cache has {len(layer.keys)} rows, and the prompt {rows}", "repeat the cache's rows")
        if _span(layer) < min(end, (pool.window or end) if layer.is_sliding else end):
            raise Obstacle(f"the cache holds only {_span(layer)} of the tokens that are seen", "pass a longer cache")
    windows = [pool.window for pool in memory.page_pools if pool.window is not None]
    holey = mask[(mask[:, :-1] & ~mask[:, 1:]).any(1)]
    if windows and len(holey) and end - int(holey.byte().argmax(1).min()) > min(windows):
        raise Obstacle("a sliding window reaches across padding", "pad only on the left")  # it counts columns


class Loan:
    """A cache whose contents are in the engine. Until `give_back`, its dynamic layers are empty."""

    def __init__(self, cache: Any, memory: Memory, traits: Traits, is_wanted_back: bool) -> None:
        self._cache, self._memory, self._traits = cache, memory, traits
        self._is_wanted_back = is_wanted_back
        self._owed: dict[Key, None] = {}
        self._masked: dict[Key, tuple[Tensor, Tensor, list[Tensor]]] = {}  # rows, columns, and what they held
        layers = layers_of(cache)
        for pool in memory.page_pools:
            spans = (_span(layers[index]) if layers else math.inf for index, _ in pool.blocks)
            pool.keeps_all = is_wanted_back and max(spans) > (pool.window or math.inf)

    def take_empty(self) -> None:
        self._owed = dict.fromkeys(self._memory.pool_of)

    def take(self, sequences: list[Sequence], mask: Tensor) -> None:
        """The cache has the mask's columns, and the sequences have room for its tokens."""
        self._memory.grow()
        places = functools.cache(lambda pool: self._locate(pool, sequences, mask))
        for key in sorted(self._memory.pool_of):
            layer, pool = self._cache.layers[key[0]], self._memory.pool_of[key]
            if isinstance(pool, PagePool):
                self._take_pages(key, layer, places(pool), mask)
            else:
                states, target = getattr(layer, f"{key[1]}_states"), self._memory.tensor(key)
                target[[sequence.slots[0].source for sequence in sequences]] = states[0].to(target)
                if type(self._cache) is DynamicCache:
                    getattr(layer, f"is_{key[1]}_states_initialized")[0], states[0] = False, None
            self._owed[key] = None

    def give_back(self, sequences: list[Sequence], mask: Tensor, frees: bool) -> None:
        """Fill the cache as if it had seen the mask's columns. With `frees`, the engine's tensors go."""
        places = functools.cache(lambda pool: self._locate(pool, sequences, mask))
        lengths = mask.sum(1).tolist()
        for key in sorted(self._owed) if self._is_wanted_back and mask.shape[1] else ():
            pool = self._memory.pool_of[key]
            if isinstance(pool, PagePool):
                self._give_pages(key, places(pool))
            else:
                slots = [x.slots[0].holding(length) for x, length in zip(sequences, lengths, strict=True)]
                self._give_state(key, slots, mask.shape[1])
            del self._owed[key]
            if frees or pool.tensors[key].device != pool.device:
                self._memory.drop(key)

    def forfeit(self) -> None:
        """If it cannot be given back whole, an empty cache is at least no wrong one."""
        self._owed = {}
        for layer in layers_of(self._cache):
            if isinstance(layer, StaticLayer):
                layer.reset()
            else:
                layer.__init__(sliding_window=getattr(layer, "sliding_window", None))

    def _locate(self, pool: PagePool, sequences: list[Sequence], mask: Tensor) -> Tensor:
        """`[2,B,columns]`: the page of each column, and its place there. What is not kept is in the scratch page."""
        index = self._memory.page_pools.index(pool)
        tables = [[*map(pool.source_of, sequence.pages[index].table), SCRATCH] for sequence in sequences]
        table = torch.nn.utils.rnn.pad_sequence([torch.tensor(own, device="cpu") for own in tables], batch_first=True)
        tokens = (mask.cumsum(1) - 1).clamp(min=0)
        return torch.stack((table.gather(1, tokens // PAGE).masked_fill(~mask, SCRATCH), tokens % PAGE)).to(pool.device)

    def _views(self, pages: Tensor) -> tuple[Tensor, ...]:
        """The keys and the values, each `[pages,PAGE,heads,features]`."""
        width = self._traits.latent_width
        return pages.unbind(1) if width is None else pages[:, :, None].tensor_split((width,), -1)

    def _regrouped(self, states: list[Tensor], sizes: tuple[int, int]) -> list[Tensor]:
        """Pages have the two features of a rotary pair side by side. `sizes` are the pairs' layout as it comes."""
        if not self._traits.caches_pairs_apart:
            return states
        return [states[0], states[1].unflatten(3, sizes).mT.flatten(3)]

    def _take_pages(self, key: Key, layer: Any, places: Tensor, mask: Tensor) -> None:
        held = [x[:, :, : mask.shape[1]] for x in (layer.keys, layer.values)]  # a sliding layer has the last columns
        first, tensor = mask.shape[1] - held[0].shape[2], self._memory.tensor(key)
        pages, offsets = places[:, :, first:]
        for view, states in zip(self._views(tensor), self._regrouped(held, (2, -1)), strict=True):
            view[pages, offsets] = states.transpose(1, 2).to(view)
        if self._is_wanted_back and not mask[:, first:].all():  # a later call may unmask them
            rows, columns = (~mask[:, first:]).nonzero().to(held[0].device).unbind(1)
            self._masked[key] = rows, columns + first, [states[rows, :, columns] for states in held]
        if not isinstance(layer, StaticLayer):
            layer.keys, layer.values = (x.new_empty((*x.shape[:2], 0, x.shape[3])) for x in held)

    def _give_pages(self, key: Key, places: Tensor) -> None:
        cache, pool, length = self._cache, self._memory.pool_of[key], places.shape[2]
        layer: Any = cache.layers[key[0]] if key[0] < len(cache.layers) else None
        first = max(length - layer.sliding_window + 1, 0) if type(layer) is cache_utils.DynamicSlidingWindowLayer else 0
        try:
            states = self._gather(pool.tensors[key], places[:, :, first:])
        except torch.OutOfMemoryError:  # there is no room for a layer twice, so it goes by way of the host
            pool.tensors[key] = pool.tensors[key].cpu()
            states = self._gather(pool.tensors[key], places[:, :, first:])
        states = self._regrouped([x.to(pool.device) for x in states], (-1, 2))
        if layer is not None and layer.keys is not None:  # under autocast its dtypes are not the weights'
            states = [x.to(own) for x, own in zip(states, (layer.keys, layer.values), strict=True)]
        if key in self._masked:
            rows, columns, masked = self._masked.pop(key)
            kept = columns >= first
            for target, own in zip(states, masked, strict=True):
                target[rows[kept], :, columns[kept] - first] = own[kept]
        if isinstance(layer, StaticLayer):
            layer.reset()
            layer.update(*states)
            return
        if layer is None or not layer.is_initialized:
            cache.update(*(x[:, :, :0] for x in states), key[0])
            layer = cache.layers[key[0]]
        layer.keys, layer.values = states
        if layer.is_sliding:
            layer.cumulative_length = length

    def _gather(self, tensor: Tensor, places: Tensor) -> list[Tensor]:
        views, (pages, offsets) = self._views(tensor), places[:, :, None].to(tensor.device)
        heads = torch.arange(views[0].shape[2], device=tensor.device)[:, None]
        return [view[pages, offsets, heads].masked_fill_((pages == SCRATCH)[..., None], 0) for view in views]

    def _give_state(self, key: Key, slots: list[int], length: int) -> None:
        layer = self._cache.layers[key[0]]
        getattr(layer, f"update_{key[1]}_state")(self._memory.pool_of[key].tensors[key][slots])
        if hasattr(layer, "cumulative_length_linear"):  # after 5.17
            layer.cumulative_length_linear.fill_(length)


def _span(layer: Any) -> float:
    """How many tokens a query can see in it."""
    return getattr(layer, "max_cache_len", None) or getattr(layer, "sliding_window", None) or math.inf
