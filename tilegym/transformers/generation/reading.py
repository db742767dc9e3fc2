"""Reading a patched model into `records.py`, or finding why the step would not compute what it does.

The step calls almost none of the model's modules. So each has to be what its family's row says, with nothing attached.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from tilegym._originals import is_original_method
from tilegym.transformers import attention, experts, forwards
from tilegym.transformers.experts import expert_terms
from tilegym.transformers.families import Family
from tilegym.transformers.generation.obstacles import RESTORE_CODE, Obstacle, check_attachments, check_code
from tilegym.transformers.generation.records import Attention, Decoder, Experts, Layer, Linear, Mlp, Norm
from tilegym.transformers.layers import activation_of, norm_terms

_LOOP_METHODS = ("_sample", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_ONE_KIND = "load the weights unquantised, in one dtype, on one GPU"


class Reader:
    """For the layers that most families have. `family_readers.py` has the others."""

    noise: tuple[str, ...] = ("attention_dropout",)  # settings that make training mode random

    def __init__(self, model: Any, family: Family) -> None:
        self.model, self.family = model, family
        self.names = {module: name or "the model" for name, module in model.named_modules()}
        self.body = getattr(model.model, "language_model", model.model)
        self.config, self.first = self.body.config, next(self.body.parameters())

    def decoder(self) -> Decoder:
        model, body = self.model, self.body
        for name in _LOOP_METHODS:
            if name in vars(model) or not is_original_method(type(model), name):
                raise Obstacle(f"other code has replaced {name}", RESTORE_CODE)
        if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
            raise Obstacle("there is a hook on all modules", "remove the hook")
        layers = tuple(self.layer(layer, i) for i, layer in enumerate(body.layers[: self.config.num_hidden_layers]))
        for module, name in self.names.items():
            check_attachments(name, module)
        for kind in dict.fromkeys(map(type, self.names)):
            check_code(kind)
        ropes = body.rotary_emb.rope_type
        for rope in ropes.values() if isinstance(ropes, dict) else [ropes]:
            if "dynamic" in rope or rope == "longrope":
                raise Obstacle(f"{rope} RoPE changes its frequencies with the length", "load it with a fixed rope_type")
        if body.training and any(getattr(self.config, name) for name in self.noise):
            raise Obstacle("the model is in training mode, with dropout", "call model.eval()")
        if self.first.dtype not in _DTYPES or self.first.device.type not in ("cuda", "cpu"):
            raise Obstacle(f"the weights are {self.first.dtype} on {self.first.device.type}", _ONE_KIND)
        self.weight(body.embed_tokens)
        state = (*state_of(body.embed_tokens), *state_of(body.rotary_emb))
        softcap = getattr(model.config, "final_logit_softcapping", None) if self.family.is_sandwich else None
        ending = (self.norm(body.norm), self.linear(model.lm_head), softcap)
        return Decoder(body.embed_tokens, body.rotary_emb, layers, *ending, state)

    def layer(self, layer: Any, index: int) -> Layer:
        self.check_layer(layer)
        first, second = self.norm(layer.input_layernorm), self.norm(layer.post_attention_layernorm)
        mixer, mlp = self.attention(layer.self_attn, index), self.feed_forward(layer.mlp)
        if not self.family.is_sandwich:
            return Layer(first, mixer, None, second, mlp, None)
        around_mlp = self.norm(layer.pre_feedforward_layernorm), self.norm(layer.post_feedforward_layernorm)
        return Layer(first, mixer, second, around_mlp[0], mlp, around_mlp[1])

    def attention(self, module: Any, index: int) -> Attention:
        family, config = self.family, self.config
        self.check_swapped(module, attention.ROPE in vars(module) and attention.is_still_chosen(module))
        self.check_part(attention.obstacle(module))
        if module.layer_idx != index:
            raise Obstacle(f"{self.names[module]} has the layer_idx {module.layer_idx}", "number the layers in order")
        if not (module.is_causal and getattr(config, "is_causal", True)):
            raise Obstacle("the attention is not causal", "make it causal")
        norms = self.head_norms(module, index) if family.norms_heads else None
        if norms is not None and norms[0].eps != norms[1].eps:
            raise Obstacle(f"the norms of {self.names[module]} differ in eps", "give them one eps")
        softcap = module.attn_logit_softcapping if family.caps_scores else None
        rope_kind = (config.layer_types[index],) if family.ropes_by_layer else ()
        (q, k, v), out, window = self.qkv(module), self.linear(module.o_proj), family.window(config, index)
        return Attention(
            q, k, v, out, index, module.head_dim, module.scaling, window, rope_kind, norms, softcap=softcap
        )

    def qkv(self, module: Any) -> tuple[Linear, Linear | None, Linear | None]:
        return self.linear(module.q_proj), self.linear(module.k_proj), self.linear(module.v_proj)

    def head_norms(self, module: Any, index: int) -> tuple[Norm, Norm]:
        return self.norm(module.q_norm), self.norm(module.k_norm)

    def feed_forward(self, block: Any) -> Mlp | Experts:
        if not self.family.has(block, "SparseMoeBlock"):
            return self.mlp(block)
        router = self.of_kind(block.gate, "TopKRouter")
        routing = (Linear(self.weight(router), None), router.top_k, bool(getattr(router, "norm_topk_prob", True)))
        routed = self.experts(block.experts, *routing)
        if not self.family.shares_an_expert:
            return routed
        return routed._replace(shared=(self.mlp(block.shared_expert), self.linear(block.shared_expert_gate)))

    def mlp(self, module: Any) -> Mlp:
        self.check_swapped(module)
        gate, up, down = map(self.linear, (module.gate_proj, module.up_proj, module.down_proj))
        return Mlp(gate, up, down, self.activation(module))

    def experts(self, module: Any, router: Linear, top_k: int, normalize: bool) -> Experts:
        self.check_swapped(self.of_kind(module, "Experts"), experts.is_still_chosen(module))
        self.check_part(experts.obstacle(module))
        return Experts(router, top_k, normalize, *expert_terms(module, self.weight))

    def norm(self, module: Any) -> Norm:
        self.check_swapped(module)
        return Norm(self.weight(module), *norm_terms(module)[1:])

    def linear(self, module: Any) -> Linear:
        if type(module) is not nn.Linear:
            raise self.foreign_layer(module)
        return Linear(self.weight(module), None if module.bias is None else self.weight(module, "bias"))

    def activation(self, module: Any) -> str:
        if (activation := activation_of(module)) is None:
            raise Obstacle(f"there is no kernel for the activation of {self.names[module]}", "use SiLU or GELU")
        return activation

    def weight(self, module: Any, name: str = "weight") -> Tensor:
        """Detached, so that its memory lasts through the call whatever becomes of the parameter."""
        weight, first = getattr(module, name, None), self.first
        if weight is None:
            problem = "is missing, as where a quantiser has packed it"
        elif type(weight) is not nn.Parameter:
            problem = f"is a {type(weight).__name__}, as quantised, sharded and computed weights are"
        elif (weight.dtype, weight.device) != (first.dtype, first.device):
            problem = f"is {weight.dtype} on {weight.device}, and others are {first.dtype} on {first.device}"
        else:
            return weight.detach()
        raise Obstacle(f"{self.names[module]}.{name} {problem}", _ONE_KIND)

    def of_kind(self, module: Any, kind: str) -> Any:
        if not self.family.has(module, kind):
            raise self.foreign_layer(module)
        return module

    def check_layer(self, layer: Any) -> None:
        if "residual" not in self.family.lacks:
            self.check_swapped(layer)
        self.of_kind(layer, "DecoderLayer")

    def check_swapped(self, module: Any, is_switched_on: bool = True) -> None:
        if not (is_switched_on and forwards.is_swapped(module)):
            remedy = "patch again with every switch on, and see tilegym.report(model) for what is left alone"
            raise Obstacle(f"{self.names[module]} is not wholly patched", remedy)

    def check_part(self, reason: str | None) -> None:
        if reason is not None:
            raise Obstacle(reason, RESTORE_CODE)

    def foreign_layer(self, module: Any) -> Obstacle:
        kind = f"{type(module).__module__}.{type(module).__name__}"
        remedy = (
            "merge the adapter with merge_and_unload()"
            if kind.startswith("peft.")
            else "use the stock layer, unquantised"
        )
        return Obstacle(f"{self.names.get(module, 'a layer')} is a {kind}, which the step cannot stand in for", remedy)


def state_of(module: nn.Module) -> tuple[object, ...]:
    tensors = (tensor.detach() for tensor in (*module.parameters(), *module.buffers()))
    return (type(module), *tensors, *(value for value in vars(module).values() if type(value) in (int, float)))
