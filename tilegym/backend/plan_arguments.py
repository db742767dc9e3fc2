"""The start of a plan's source: it takes the arguments apart, and checks that they are like the recorded ones."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from tilegym._torch_internals import layout_check


class Arguments:
    """`lines` give each argument a name, unless the call has another form. `conditions` are about those names."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any], constant: Callable[[Any], str]) -> None:
        self.tensors: dict[str, Tensor] = {}  # by name, each once
        self.conditions: list[str] = []
        self.lines = [f"if len(args) != {len(args)} or len(kwargs) != {len(kwargs)}: return MISSED"]
        self._constant, self._count = constant, 0
        self._unpack("args", args)
        self._unpack(f"[{', '.join(f'kwargs.get({name!r}, MISSED)' for name in kwargs)}]", list(kwargs.values()))
        if self.tensors:
            self.conditions.append(f"{constant(layout_check(*self.tensors.values()))}({', '.join(self.tensors)})")
        del self._constant  # the recorder's method: a cycle would keep the tensors until the next collection

    def _unpack(self, source: str, values: Sequence[Any]) -> None:
        names = [f"a{self._count + index}" for index in range(len(values))]
        self._count += len(values)
        if names:
            self.lines.append(f"[{', '.join(names)}] = {source}")
        for name, value in zip(names, values, strict=True):
            self._match(name, value)

    def _match(self, name: str, value: Any) -> None:
        has_its_type = f"type({name}) is {self._constant(type(value))}"  # 1, 1.0 and True are equal, but not to an op
        if type(value) in (tuple, list) or hasattr(value, "_fields"):
            self.lines.append(f"if not ({has_its_type} and len({name}) == {len(value)}): return MISSED")
            self._unpack(name, value)
        elif not isinstance(value, Tensor):
            same = self._constant(value)
            self.conditions.append(f"({name} is {same} or {has_its_type} and {name} == {same})")
        elif first := next((other for other, x in self.tensors.items() if x is value), None):
            self.conditions.append(f"{name} is {first}")
        else:
            self.tensors[name] = value
            # `layout_check` would end the process on a nested tensor. On a sparse one, `data_ptr` raises first.
            starts_alike = f"{name}.data_ptr() & 15 == {value.data_ptr() & 15}"
            self.conditions.append(f"{has_its_type} and not {name}.is_nested and {starts_alike}")
