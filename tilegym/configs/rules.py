"""Tunable config rules: a default, the candidates that `tilegym tune` tries, and the look-up of its result."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

from tilegym.configs import Gpu, size_class, tables

R = TypeVar("R", bound=Callable[..., Any])
Changes = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Axis:
    """Alternatives for some fields of a config. Where a rule gives several configs, `part` picks one."""

    options: Sequence[Changes]
    part: int | None = None

    def apply(self, config: Any, changes: Changes) -> Any:
        if self.part is None:
            return dataclasses.replace(config, **changes)
        return tuple(dataclasses.replace(x, **changes) if i == self.part else x for i, x in enumerate(config))


def vary(fields: str, *options: Any, part: int | None = None) -> Axis:
    """`vary("m n", (64, 128), (128, 64))` changes two fields together."""
    names = fields.split()
    return Axis([dict(zip(names, x if len(names) > 1 else (x,), strict=True)) for x in options], part)


class Rule:
    """Wraps `function(gpu, *arguments)`."""

    trial: Callable[["Rule", Gpu, tuple[Any, ...]], Any] | None = None  # while tuning, it answers for every rule

    def __init__(self, function: Callable[..., Any], axes: Sequence[Axis], lengths: Sequence[str]) -> None:
        self.default, self.axes = function, axes
        self.backend = function.__module__.removeprefix("tilegym.configs.").partition(".")[0]
        self._parameters = {name: name in lengths for name in list(inspect.signature(function).parameters)[1:]}
        self.look_up = functools.lru_cache(1024)(self._look_up)
        tables.on_change.append(self.look_up.cache_clear)

    def __call__(self, gpu: Gpu, *arguments: Any) -> Any:
        return self.look_up(gpu, *arguments) if Rule.trial is None else Rule.trial(self, gpu, arguments)

    def key(self, arguments: tuple[Any, ...]) -> str:
        pairs = zip(self._parameters.items(), arguments, strict=True)
        shown = (f"{name}<={size_class(x)}" if is_length else f"{name}={x}" for (name, is_length), x in pairs)
        return " ".join((f"{self.backend}.{self.default.__name__}", *shown))

    def candidates(self, default: Any) -> Iterator[Any]:
        for choice in itertools.product(*([{}, *axis.options] for axis in self.axes)):
            config = default
            for axis, changes in zip(self.axes, choice, strict=True):
                config = axis.apply(config, changes)
            yield config

    def _look_up(self, gpu: Gpu, *arguments: Any) -> Any:
        """Only a candidate is ever run, whatever a file says: other values may be wrong, and not just slow."""
        default = self.default(gpu, *arguments)
        if (stored := tables.stored_config(gpu.name, gpu.arch, self.key(arguments))) is None:
            return default
        return next((config for config in self.candidates(default) if as_fields(config) == stored), default)


def tunable(*axes: Axis, lengths: Sequence[str] = ()) -> Callable[[R], R]:
    """Every mix of the axes' options has to be right for every call. `lengths` count only by their `size_class`."""

    def decorate(function: R) -> R:
        return cast(R, Rule(function, axes, lengths))

    return decorate


def as_fields(config: Any) -> list[Changes]:
    return [dict(vars(part)) for part in (config if isinstance(config, tuple) else (config,))]
