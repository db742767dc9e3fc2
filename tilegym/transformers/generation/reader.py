"""Reading a patched model's modules into the engine's records, or finding why the engine would compute something else.

The engine calls almost none of those modules. So each has to be what its family says, with nothing attached.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from tilegym._originals import is_original_method
from tilegym.engine.feed_forward import Experts, PlainMlp, Router
from tilegym.engine.layers import LayerNorm
from tilegym.engine.mixers.recurrent import Convolution
from tilegym.transformers import attention, experts, forwards
from tilegym.transformers.generation import lora
from tilegym.transformers.generation.obstacles import PATCH_AGAIN, RESTORE_CODE, Obstacle
from tilegym.transformers.layers import activation_of, norm_terms
from tilegym.transformers.quantizers import libraries, swapping
from tilegym.transformers.quantizers.products import packed_weight
from tilegym.transformers.quantizers.stored import Stored, UnknownVariant
from tilegym.weights.dense import Dense
from tilegym.weights.norm import Norm
from tilegym.weights.projection import Projection

ONE_KIND = "load the weights in one dtype, on one GPU"

_GELUS: dict[str | None, str] = {"gelu": "none", "gelu_tanh": "tanh"}

# By a quantised layer's bias. A graph reads them by address, so each call writes them anew in place.
_cast_biases = WeakIdKeyDictionary()


class Reader:
    def __init__(self, model: Any, is_of_kind: Callable[[nn.Module, str], bool]) -> None:
        self.model, self._is_of_kind = model, is_of_kind
        self.body = getattr(model.model, "language_model", model.model)
        self.config, first = self.body.config, next(self.body.parameters())
        self.dtype, self.device = first.dtype, first.device
        self.has_derived_tensors = False
        self._worth_taking: set[type] = set()  # of quantised layers

    def name(self, module: nn.Module) -> str:
        return next((name for name, other in self.model.named_modules() if other is module), "a layer") or "the model"

    def weight(self, module: Any, name: str = "weight") -> Tensor:
        """Detached, so that its memory lasts through the call whatever becomes of the parameter."""
        weight = _attribute(module, name)
        if weight is None:
            problem = "is missing, as where a quantiser has packed it"
        elif type(weight) is not nn.Parameter:
            problem = f"is a {type(weight).__name__}, as quantised, sharded and computed weights are"
        elif weight.dtype != self.dtype or weight.device != self.device:
            problem = f"is {weight.dtype} on {weight.device}, and others are {self.dtype} on {self.device}"
        else:
            return weight.detach()
        raise Obstacle(f"{self.name(module)}.{name} {problem}", ONE_KIND)

    def small_tensor(self, module: Any, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """A parameter or a buffer that, unless `dtype` is given, may be wider than the weights."""
        x = getattr(module, name, None)
        if not isinstance(x, Tensor) or type(x) not in (Tensor, nn.Parameter):
            return self.weight(module, name)
        if x.device != self.device or x.dtype not in (self.dtype, dtype or torch.float32):
            reason = f"{self.name(module)}.{name} has another dtype or device than the weights"
            raise Obstacle(reason, "move the whole model with .to()")
        return x.detach()

    def projection(self, module: Any) -> Projection:
        if type(module) is nn.Linear or not lora.is_layer(module):
            return self._base_projection(module)
        base = self._base_projection(module.base_layer)
        adapters = lora.read_adapters(module, base, self.name)
        self.has_derived_tensors |= any(adapter.gains is not None for adapter in adapters)
        return base._replace(adapters=adapters)

    def unadapted_projection(self, module: Any) -> Projection:
        """For a layer that the engine does not multiply by in the usual way."""
        if (projection := self.projection(module)).adapters:
            raise Obstacle(f"{self.name(module)} has an adapter", lora.MERGE)
        return projection

    def bare_projection(self, module: Any) -> Projection:
        """Of any module that has a weight and perhaps a bias."""
        return Projection(Dense(self.weight(module)), self._bias(module))

    def convolution(self, module: Any, activation: str | None) -> Convolution:
        if type(module) is not nn.Conv1d:
            raise self._foreign_layer(module)
        return Convolution(self.weight(module)[:, 0], self._bias(module), activation)

    def norm(self, module: Any) -> Norm:
        self.check_swapped(module)
        return Norm(self.weight(module), *norm_terms(module)[1:])

    def layer_norm(self, module: Any) -> LayerNorm:
        """torch's, or the family's own."""
        eps = module.eps if type(module) is nn.LayerNorm else self.of_kind(module, "LayerNorm").variance_epsilon
        return LayerNorm(self.weight(module), self._bias(module), eps)

    def plain_mlp(self, module: Any, up: Any, function: Any, down: Any) -> PlainMlp:
        activation = activation_of(forwards.StandIn(self.of_kind(module, "MLP"), act_fn=function))
        if activation not in _GELUS:
            raise Obstacle(f"there is no kernel for the activation of {self.name(module)}", "use GELU")
        return PlainMlp(self.projection(up), self.projection(down), _GELUS[activation])

    def bare_eps(self, norm: nn.Module) -> float:
        """Of a norm that has no weight."""
        self.check_swapped(norm)
        weight, eps, _ = norm_terms(norm)
        if weight is not None:
            raise self._foreign_layer(norm)
        return eps

    def experts(self, module: Any, router: Router) -> Experts:
        if libraries.library_of(module):
            stored = self._stored(module)
            gate_up, down = (self._quantized_projection(module, each) for each in (stored.gate_up, stored.down))
            return Experts(router, gate_up, down, stored.options)
        self.check_swapped(self.of_kind(module, "Experts"), experts.is_still_chosen(module))
        _check_part(experts.obstacle(module))
        w1, w2, options = experts.expert_terms(module, self.weight)
        rest = dict(options)
        gate_up, down = (
            Projection(Dense(w1), rest.pop("w1_bias", None)),
            Projection(Dense(w2), rest.pop("w2_bias", None)),
        )
        return Experts(router, gate_up, down, tuple(rest.items()))

    def activation(self, module: Any) -> str:
        if (activation := activation_of(module)) is None:
            raise Obstacle(f"there is no kernel for the activation of {self.name(module)}", "use SiLU or GELU")
        return activation

    def of_kind(self, module: Any, kind: str) -> Any:
        if not self._is_of_kind(module, kind):
            raise self._foreign_layer(module)
        return module

    def check_layer(self, layer: Any, is_swapped: bool) -> None:
        if is_swapped:
            self.check_swapped(layer)
        self.of_kind(layer, "DecoderLayer")

    def check_mixer(self, module: Any, index: int, is_switched_on: bool = True) -> None:
        self.check_swapped(module, is_switched_on)
        if module.layer_idx != index:
            raise Obstacle(f"{self.name(module)} has the layer_idx {module.layer_idx}", "number the layers in order")

    def check_attention(self, module: Any, index: int, only_decodes: bool = False) -> None:
        self.check_mixer(module, index, attention.ROPE in vars(module) and attention.is_still_chosen(module))
        _check_part(attention.obstacle(module))
        if not ((module.is_causal or only_decodes) and getattr(self.config, "is_causal", True)):
            raise Obstacle("the attention is not causal", "make it causal")

    def check_method(self, module: Any, name: str) -> None:
        if name in vars(module) or not is_original_method(type(module), name):
            raise Obstacle(f"other code has replaced {name}", RESTORE_CODE)

    def check_swapped(self, module: Any, is_switched_on: bool = True) -> None:
        if not (is_switched_on and forwards.is_swapped(module)):
            raise Obstacle(f"{self.name(module)} is not wholly patched", PATCH_AGAIN)

    def _base_projection(self, module: Any) -> Projection:
        if libraries.library_of(module):
            return self._quantized_projection(module, self._stored(module))
        if type(module) is not nn.Linear:
            raise self._foreign_layer(module)
        return self.bare_projection(module)

    def _stored(self, module: Any) -> Any:
        is_swapped = swapping.is_swapped(module)
        try:
            stored = libraries.read(module, is_thorough=not is_swapped)
        except UnknownVariant as variant:
            raise Obstacle(f"{self.name(module)} {variant}", variant.remedy) from None
        if not is_swapped:
            raise Obstacle(f"{self.name(module)} is quantised, and not patched", PATCH_AGAIN)
        return stored

    def _quantized_projection(self, module: Any, stored: Stored) -> Projection:
        if (device := stored.weight.codes.device) != self.device:
            raise Obstacle(f"{self.name(module)} is on {device}, and other weights are on {self.device}", ONE_KIND)
        if type(module) not in self._worth_taking and not libraries.is_worth_taking(module, device):
            raise Obstacle(f"there is no kernel for quantised weights on {device.type}", "run the model on a GPU")
        self._worth_taking.add(type(module))
        bias = None if stored.bias is None else self._in_our_dtype(stored.bias)
        return Projection(packed_weight(stored, self.dtype), bias)

    def _in_our_dtype(self, bias: Tensor) -> Tensor:
        """bitsandbytes casts a bias to its compute dtype at the first call, and gptqmodel keeps it in fp16."""
        if (bias.dtype, bias.device) == (self.dtype, self.device):
            return bias.detach()
        self.has_derived_tensors, kept = True, _cast_biases.get(bias)
        with torch.inference_mode(False):
            if kept is None or (kept.dtype, kept.device, kept.shape) != (self.dtype, self.device, bias.shape):
                kept = _cast_biases[bias] = torch.empty(bias.shape, dtype=self.dtype, device=self.device)
            return kept.copy_(bias.detach())

    def _bias(self, module: Any) -> Tensor | None:
        return None if _attribute(module, "bias") is None else self.weight(module, "bias")

    def _foreign_layer(self, module: Any) -> Obstacle:
        if libraries.library_of(module):
            self._stored(module)  # which may know better what to do
        kind = f"{type(module).__module__}.{type(module).__name__}"
        is_adapter = kind.startswith("peft.")
        remedy = lora.MERGE if is_adapter else "use the stock layer"
        return Obstacle(f"{self.name(module)} is a {kind}, which the engine cannot stand in for", remedy)


def _check_part(reason: str | None) -> None:
    if reason is not None:
        raise Obstacle(reason, RESTORE_CODE)


def _attribute(module: Any, name: str) -> Any:
    """`getattr` finds a parameter only after an exception, and each call of `generate` reads hundreds."""
    own = module._parameters
    return own[name] if name in own and name not in vars(module) else getattr(module, name, None)
