"""Noticing that a streamer, a processor or a criterion has changed the model in the middle of a call.

Reading the model anew would take longer than a small model's step, so its dicts are compared with copies. Even that is
half of the host's work for a step, so it is skipped while a `DictWatch` has seen nothing, and no loop runs in Python.
An adapter brings ten modules to each projection, and of those only what can change a result is compared.
"""

import operator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from tilegym._originals import globals_of
from tilegym._torch_internals import DictWatch, without_subclass_hooks
from tilegym.transformers.generation import lora
from tilegym.transformers.generation.reading import modules_of
from tilegym.transformers.rope import scaling_of

_HELD_BY = {nn.ModuleDict: "_modules", nn.ParameterDict: "_parameters"}  # these are never called
_WITH_NO_SETTINGS = (nn.Linear, nn.Identity)
_version_of = operator.attrgetter("_version")


class Snapshot:
    def __init__(self, model: Any) -> None:
        modules: list[nn.Module] = [module for module in modules_of(model) if not scaling_of(module)]
        hooks = (torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks)
        dicts: list[Any] = [*hooks, vars(model.config.get_text_config())]
        self._counted: list[dict[str, Any]] = []  # attributes of which only a new one, such as a `forward`, matters
        self._adapted: list[nn.Module] = []
        for module in modules:
            dicts += self._watch(module)
        self._others = [each for each in dicts if not isinstance(each, dict)]  # lists
        dicts = [each for each in dicts if isinstance(each, dict)]
        self._empty, self._dicts = [each for each in dicts if not each], [each for each in dicts if each]
        self._copies, self._attributes = [each.copy() for each in self._dicts], self._read_attributes()
        self._other_copies = [each.copy() for each in self._others]
        self._kinds = {type(module) for module in modules}
        tensors = (x for module in modules for x in (*module._parameters.values(), *module._buffers.values()))
        self.weights = [plain for x in tensors if x is not None for plain in _plain_tensors(x)]
        self._versioned = [x for x in self.weights if not x.is_inference()]
        self._facts = self._read_facts()
        self._dict_watch, self._do_dicts_differ = DictWatch([*dicts, *self._counted]), False

    def is_outdated(self) -> bool:
        try:
            if self._dict_watch.may_have_changed() or self._do_dicts_differ:
                self._do_dicts_differ = True  # also if comparing them raises
                self._do_dicts_differ = (
                    any(self._empty) or self._dicts != self._copies or self._read_attributes() != self._attributes
                )
            return self._do_dicts_differ or self._others != self._other_copies or self._read_facts() != self._facts
        except (RuntimeError, ValueError):  # a tensor or an array was compared with another that has taken its place
            return True

    def _watch(self, module: nn.Module) -> tuple[Any, ...]:
        """Returns its dicts and lists that have to stay as they are."""
        state, kind = vars(module), type(module)
        if kind in _HELD_BY:
            return (state[_HELD_BY[kind]],)
        hooks = (module._forward_hooks, module._forward_pre_hooks)
        if kind in _WITH_NO_SETTINGS and "forward" not in state:
            self._counted.append(state)
            return module._parameters, *hooks
        if not lora.is_layer(module):
            return state, module._modules, module._parameters, module._buffers, *hooks
        self._counted.append(state)
        self._adapted.append(module)
        return module._modules, *lora.changed_in_place(module), *hooks

    def _read_attributes(self) -> list[object]:
        return [list(map(len, self._counted)), list(map(lora.switches_of, self._adapted))]

    def _read_facts(self) -> list[object]:
        with without_subclass_hooks():  # bitsandbytes' `__torch_function__` would take a millisecond a step
            return [
                [(kind.forward, globals_of(kind.forward)) for kind in self._kinds],
                list(map(Tensor.data_ptr, self.weights)),
                list(map(_version_of, self._versioned)),
            ]


def _plain_tensors(x: Any) -> list[Any]:
    """A subclass such as torchao's only wraps those that have the values."""
    return [getattr(x, name) for name in x.__tensor_flatten__()[0]] if hasattr(x, "__tensor_flatten__") else [x]
