"""Noticing that a streamer, a processor or a criterion has changed the model in the middle of a call.

Reading the model anew would take longer than a small model's step, so its dicts are compared with copies. Even that is
half of the host's work for a step, so no loop of the comparison runs in Python.
"""

import itertools
import operator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from tilegym._originals import globals_of
from tilegym.transformers.generation import lora
from tilegym.transformers.rope import scaling_of

_OF_A_MODULE = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
_OF_AN_ADAPTER = ("scaling", "merged_adapters")  # which PEFT changes in place
_version_of = operator.attrgetter("_version")


class Snapshot:
    def __init__(self, model: Any) -> None:
        modules: list[nn.Module] = [module for module in model.modules() if not scaling_of(module)]
        own = ((vars(module), *(vars(module)[name] for name in _OF_A_MODULE)) for module in modules)
        shared = (torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks)
        dicts: list[Any] = [*itertools.chain.from_iterable(own), *shared, vars(model.config.get_text_config())]
        dicts += (vars(module)[name] for module in filter(lora.is_layer, modules) for name in _OF_AN_ADAPTER)
        self._empty, self._dicts = [each for each in dicts if not each], [each for each in dicts if each]
        self._copies = [each.copy() for each in self._dicts]
        self._kinds = {type(module) for module in modules}
        tensors = (x for module in modules for x in (*module.parameters(False), *module.buffers(False)))
        self.weights = [plain for x in tensors for plain in _plain_tensors(x)]
        self._versioned = [x for x in self.weights if not x.is_inference()]
        self._versions = self._read_versions()

    def is_outdated(self) -> bool:
        try:
            return any(self._empty) or self._dicts != self._copies or self._read_versions() != self._versions
        except (RuntimeError, ValueError):  # a tensor or an array was compared with another that has taken its place
            return True

    def _read_versions(self) -> list[object]:
        code = [(kind.forward, globals_of(kind.forward)) for kind in self._kinds]
        return [code, list(map(Tensor.data_ptr, self.weights)), list(map(_version_of, self._versioned))]


def _plain_tensors(x: Any) -> list[Any]:
    """A subclass such as torchao's only wraps those that have the values."""
    return [getattr(x, name) for name in x.__tensor_flatten__()[0]] if hasattr(x, "__tensor_flatten__") else [x]
