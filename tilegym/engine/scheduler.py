"""Continuous batching: choosing each step's tokens from requests that come and go.

    add -> waiting -> running -> ended
              ^----------'   when pages run out, the newest gives up its own and is computed again later

A step is queued before the host has seen the tokens of the one before, so the device never waits. Those tokens go from
one step to the next on the device. A request that turns out to have ended has then wasted one token's work.
"""

import hashlib
import itertools
import sys
from array import array
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilegym.engine.batch import Feed
from tilegym.engine.pages import PAGE
from tilegym.engine.pool import PoolFull
from tilegym.engine.runner import Runner
from tilegym.engine.sampling import NO_DISTRIBUTION
from tilegym.engine.sequence import Sequence
from tilegym.engine.transfers import to_device

_FORESEEN = 256  # new tokens that a pool grows for before they come
_FEWEST_STEP_TOKENS = 16


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, and the new tokens that have reached the host
    limit: int  # the length at which it ends
    stops: frozenset[int] = frozenset()
    owner: Any = None  # for the caller
    row: int | None = None  # if its next token is on the way: where it is among that step's
    names: list[bytes] = field(default_factory=list)  # of its whole pages
    published: int = 0  # how many of those are on offer to others

    def name_pages(self) -> list[bytes]:
        """A page's name stands for all the tokens up to its end."""
        for start in range(len(self.names) * PAGE, len(self.tokens) - PAGE + 1, PAGE):
            text = b"".join((*self.names[-1:], array("q", self.tokens[start : start + PAGE])))
            self.names.append(hashlib.blake2b(text, digest_size=16).digest())
        return self.names


class Choice(NamedTuple):
    """An element for each row of logits."""

    tokens: Tensor
    is_sound: Tensor | None = None
    logprobs: Tensor | None = None


class News(NamedTuple):
    request: Request
    has_ended: bool
    logprob: float | None = None
    error: Exception | None = None  # if so, it has no new token


@dataclass
class Limits:
    rows: int
    step_tokens: int
    shares_prefixes: bool = True
    runs_ahead: bool = True
    margin: float = 0.0  # the share of each pool that new requests leave to the running ones
    prefix_bytes: int = 0  # room for the prefixes of requests that have ended


Choose = Callable[[Tensor, list[Request], Callable[[], Tensor]], Choice]  # also gets a way to each one's last token


class _Flight(NamedTuple):
    requests: list[Request]
    tokens: Tensor
    on_host: list[Tensor | None]
    arrival: torch.cuda.Event | None


class Scheduler:
    def __init__(self, runner: Runner, choose: Choose, limits: Limits) -> None:
        """The runner's pools have their limits."""
        self.waiting: dict[Request, None] = {}  # the oldest first, like `running`
        self.running: dict[Request, Sequence] = {}
        self._runner, self._memory, self._choose, self._limits = runner, runner.memory, choose, limits
        self._shares = limits.shares_prefixes and not self._memory.slot_pools  # a recurrent state has no prefix
        self._pool_limits = [pool.limit for pool in self._memory.pools]
        self._flight: _Flight | None = None
        self._news: list[News] = []
        self._has_newcomers = False
        self._lift_limits()

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.running or self._flight or self._news)

    def can_hold(self, length: int) -> bool:
        pools = zip(self._memory.pools, self._pool_limits, strict=True)
        return all(pool.blocks_for(length) + pool.reserved <= limit for pool, limit in pools)

    def add(self, request: Request) -> None:
        if self.is_idle:
            self._lift_limits()
        self.waiting[request], self._has_newcomers = None, True

    def cancel(self, request: Request) -> None:
        self.waiting.pop(request, None)
        if request in self.running:
            self.running.pop(request).release()

    def step(self) -> list[News]:
        """Queue a step, and tell what has become of the one before. After an error, it can still go on."""
        try:
            flight = self._launch(self._plan())
        except BaseException as error:
            longest = max((len(request.tokens) + 2 for request in self.running), default=0)
            capacities = [pool.capacity for pool in self._memory.pools]
            self.release()
            if not isinstance(error, torch.OutOfMemoryError) or self._step_tokens <= _FEWEST_STEP_TOKENS:
                raise
            self._step_tokens //= 2
            for pool, capacity in zip(self._memory.pools, capacities, strict=True):
                pool.limit = min(pool.limit, max(capacity * 3 // 4, pool.blocks_for(longest) + pool.reserved + 1))
        else:
            self.land()
            self._flight = flight
            for row, request in enumerate(flight.requests if flight else ()):
                request.row = row
            if not self._limits.runs_ahead:
                self.land()
        news, self._news = self._news, []
        return news

    def land(self) -> None:
        """Wait for the tokens that are on their way."""
        flight, self._flight = self._flight, None
        if flight is None:
            return
        if flight.arrival is not None:
            flight.arrival.synchronize()
        columns = (itertools.repeat(None) if x is None else x.tolist() for x in flight.on_host)
        for request, token, is_sound, logprob in zip(flight.requests, *columns, strict=False):
            request.row = None
            if request not in self.running and request not in self.waiting:
                continue
            if is_sound == 0:
                self._fail(request, RuntimeError(NO_DISTRIBUTION))
                continue
            assert token is not None
            request.tokens.append(token)
            if has_ended := token in request.stops or len(request.tokens) >= request.limit:
                self.cancel(request)
            self._news.append(News(request, has_ended, logprob))

    def release(self) -> None:
        """Give the device its memory back. The running requests will be computed again."""
        self.land()
        self.waiting, self.running, self._has_newcomers = dict.fromkeys((*self.running, *self.waiting)), {}, True
        self._runner.release()

    def take_over(self, other: "Scheduler") -> None:
        """The requests of a scheduler that has been released."""
        self.waiting, self._news, self._has_newcomers = other.waiting, other._news, True

    def forget_prefixes(self) -> None:
        """Nothing that has been computed so far will be shared."""
        for pool in self._memory.page_pools:
            pool.forget_names()
        for request in self.running:
            request.published = sys.maxsize  # its later pages too depend on what is forgotten

    def _lift_limits(self) -> None:
        """They are lowered when the device runs out of memory."""
        self._step_tokens = self._limits.step_tokens
        self._lift_pool_limits()

    def _lift_pool_limits(self) -> None:
        for pool, limit in zip(self._memory.pools, self._pool_limits, strict=True):
            pool.limit = limit

    def _fail(self, request: Request, error: Exception) -> None:
        self.cancel(request)
        self._news.append(News(request, True, error=error))

    def _plan(self) -> list[tuple[Request, Feed]]:
        """The running come first, the oldest first, so that one of them always gets on."""
        plan: list[tuple[Request, Feed]] = []
        room, count = self._step_tokens, len(self.running)
        for request in list(self.running):
            is_last_on_its_way = request.row is not None and len(request.tokens) + 1 >= request.limit
            if room and request in self.running and not is_last_on_its_way and (feed := self._feed(request, room)):
                plan.append((request, feed))
                room -= len(feed.positions)
        if len(self.running) == count:
            self._admit(plan, room)
        if self._has_newcomers:
            requests = list(itertools.islice(itertools.chain(self.running, self.waiting), self._limits.rows))
            lengths = [min(request.limit, len(request.tokens) + _FORESEEN) for request in requests]
            self._memory.expect(lengths, (), self._limits.prefix_bytes * self._shares)
            self._runner.longest, self._has_newcomers = max(lengths, default=0), False
        return sorted(plan, key=lambda pair: (pair[0].row is None, len(pair[1].positions) != 1))

    def _feed(self, request: Request, room: int) -> Feed | None:
        """Reserve its next tokens, at the cost of newer requests if need be."""
        sequence, length = self.running[request], len(request.tokens) + (request.row is not None)
        count = min(length - sequence.length, room)
        while True:
            try:
                sequence.reserve(count)
                return Feed(
                    sequence, range(sequence.length, sequence.length + count), sequence.length + count == length
                )
            except PoolFull:
                newest = next(reversed(self.running))
            if newest is request and count > 1:
                count //= 2
            elif len(self.running) > 1:
                self.running.pop(newest).release()
                self.waiting = {newest: None, **self.waiting}
                if newest is request:
                    return None
            elif [pool.limit for pool in self._memory.pools] != self._pool_limits:
                self._lift_pool_limits()
            else:
                if request.row is None:  # or else that token may yet be its last
                    self._fail(request, RuntimeError(f"the request has filled the cache, with {length} tokens"))
                return None

    def _admit(self, plan: list[tuple[Request, Feed]], room: int) -> None:
        under_way: set[Hashable] = set()  # the pages that this step fills
        for request, feed in plan:
            if self._shares and len(feed.positions) > 1:
                under_way.update(request.names[request.published :])
        for request in list(itertools.islice(self.waiting, self._limits.rows)):
            if not room or len(self.running) >= self._limits.rows or request.row is not None:
                return
            names = request.name_pages()[: (len(request.tokens) - 1) // PAGE] if self._shares else []
            shared = self._cached_pages(names)
            if shared < len(names) and names[shared] in under_way:  # in the next step it can share them
                continue
            sequence = self._memory.new_sequence()
            sequence.start_at(shared * PAGE, names[:shared])
            if self.running and not self._has_room(sequence, len(request.tokens) + 1):
                sequence.release()
                return
            del self.waiting[request]
            self.running[request], request.published = sequence, shared
            if (new := self._feed(request, room)) is None:
                return
            plan.append((request, new))
            room -= len(new.positions)
            under_way.update(request.names[shared:])
            if not new.wants_logits:
                return

    def _cached_pages(self, names: list[bytes]) -> int:
        pools = self._memory.page_pools
        for count in range(len(names), 0, -1):
            if all(pool.find(names[count - 1]) is not None and pool.has_prefix(names[:count]) for pool in pools):
                return count
        return 0

    def _has_room(self, sequence: Sequence, length: int) -> bool:
        share = 1 - self._limits.margin
        for pool in self._memory.page_pools:
            if pool.used + pool.blocks_for(length) - pool.blocks_for(sequence.length) > share * pool.room:
                return False
        return all(pool.used < pool.room for pool in self._memory.slot_pools)

    def _launch(self, plan: list[tuple[Request, Feed]]) -> _Flight | None:
        if not plan:
            return None
        feeds = [feed for _, feed in plan]
        tokens = self._tokens(plan)
        (logits,) = self._runner.run(feeds, tokens)
        for request, feed in plan:
            if self._shares:
                self._publish(request, feed.sequence)
            feed.sequence.commit()
        requests = [request for request, feed in plan if feed.wants_logits]
        if not requests:
            return None

        def last_tokens() -> Tensor:
            ends = zip(itertools.accumulate(len(feed.positions) for feed in feeds), feeds, strict=True)
            places = [end - 1 for end, feed in ends if feed.wants_logits]
            return tokens if len(places) == len(tokens) else tokens[to_device(places, tokens.device)]

        choice, device = self._choose(logits, requests, last_tokens), self._runner.device
        on_host = [None if x is None else x.to("cpu", non_blocking=True) for x in choice]
        arrival = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
        return _Flight(requests, choice.tokens, on_host, arrival)

    def _tokens(self, plan: list[tuple[Request, Feed]]) -> Tensor:
        """Those that are on their way come first."""
        rows = [request.row for request, _ in plan if request.row is not None]
        known = (
            x.tokens[feed.sequence.length : feed.sequence.length + len(feed.positions)] for x, feed in plan[len(rows) :]
        )
        values = to_device([*rows, *itertools.chain.from_iterable(known)], self._runner.device)
        if rows:
            assert self._flight is not None
            values[: len(rows)] = self._flight.tokens[values[: len(rows)]]
        return values

    def _publish(self, request: Request, sequence: Sequence) -> None:
        """Before the commit, which lets go of the pages that have left a window."""
        whole = min(sequence.length + sequence.reserved, len(request.tokens)) // PAGE
        for index in range(request.published, whole):
            for pages in sequence.pages:
                pages.publish(index, request.name_pages()[index])
        request.published = max(request.published, whole)
