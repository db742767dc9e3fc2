"""The fused loss, inside the model's own `forward`.

That `forward` gets a stand-in for `self`, whose `lm_head` only remembers its input and whose `loss_function` is ours.
So the outputs, the auxiliary losses and the arguments of each family and version stay transformers' own.
"""

from collections.abc import Iterator
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.loss import loss_utils

from tilegym import ops
from tilegym._originals import home_of, is_wholly_original, recompile_if_replaced
from tilegym.backend.tracing import is_traced, run_while_tracing
from tilegym.nn._fusion import is_plain_linear
from tilegym.transformers import masks
from tilegym.transformers.decoders import takes_our_masks
from tilegym.transformers.forwards import StandIn
from tilegym.transformers.tied_embeddings import Tie, tied_embedding

_FIRST_CROSS_ENTROPY = F.cross_entropy
_SKIPPED = (
    "the logits were not computed, as tilegym fuses them into the loss when training with labels; "
    "to keep them, call tilegym.patch(model, fused_loss=False)"
)


class SkippedLogits:
    """Takes the place of the logits, and tells whoever uses it how to get them."""

    def __init__(self, *_: Any) -> None:
        """`nn.DataParallel` gathers it as it would a list: it makes another from an iterator over its items."""

    def __iter__(self) -> Iterator[Any]:
        return iter(self._refuse, None)  # raises at the first item

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_SKIPPED)  # so `hasattr`, with which wrappers search outputs for tensors, says no

    def _refuse(*_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(_SKIPPED)

    __getitem__ = __len__ = __neg__ = __matmul__ = __array__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __pow__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __torch_function__ = classmethod(_refuse)

    def __repr__(self) -> str:
        return f"<{_SKIPPED}>"


def forward_with_fused_loss(model: Any, *args: Any, **kwargs: Any) -> Any:
    trains = model.training and torch.is_grad_enabled() and kwargs.get("labels") is not None
    if not trains or not has_stock_loss(model):
        return type(model).forward(model, *args, **kwargs)
    stand_in = _FusingModel(model)
    outputs = stand_in.run(*args, **_without_a_search(model, args, kwargs))
    if not stand_in.fuses:
        return outputs
    if isinstance(outputs, tuple):
        return tuple(SkippedLogits() if output is stand_in.skipped else output for output in outputs)
    outputs.logits = SkippedLogits()
    return outputs


def _without_a_search(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Given no mask, transformers waits for the device to look for packed documents, even in positions of its own."""
    tokens = args[0] if args else kwargs.get("input_ids")
    is_plain = len(args) <= 1 and kwargs.get("attention_mask") is None and kwargs.get("position_ids") is None
    if is_traced() or not is_plain or type(tokens) is not Tensor or kwargs.get("use_cache") is not False:
        return kwargs
    has_cache = kwargs.get("cache") is not None or kwargs.get("past_key_values") is not None
    if has_cache or not takes_our_masks(model.model):
        return kwargs
    return {**kwargs, "attention_mask": masks.no_padding(tokens.device).expand(tokens.shape)}


def has_stock_loss(model: Any) -> bool:
    recompile_if_replaced(loss_utils.fixed_cross_entropy)
    is_first = F.cross_entropy is _FIRST_CROSS_ENTROPY  # the same, for a function of which torch 2.11 takes no `id`
    return model.loss_function is loss_utils.ForCausalLMLoss and _is_loss_original(is_first)


@run_while_tracing
def _is_loss_original(_: bool) -> bool:
    return is_wholly_original(loss_utils.ForCausalLMLoss) and home_of(F.cross_entropy) == F.__name__


class _FusingModel(StandIn):
    """A head with an adapter, a hook or a shard has to be called; the loss is then `cross_entropy` on its logits."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.fuses = is_plain_linear(model.lm_head)
        self.hidden_states: Any = None
        self.no_logits: Tensor | None = None
        self.skipped: Tensor | None = None
        self.tie: Tie | None = None

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        forward = type(self.original).forward
        if not self.fuses or (embedding := tied_embedding(self.original)) is None:
            return forward(self, *args, **kwargs)
        self.tie = Tie(embedding.weight)
        with embedding.register_forward_hook(self.tie, prepend=True):
            return forward(self, *args, **kwargs)

    def lm_head(self, hidden_states: Tensor) -> Tensor:
        if not self.fuses:
            return self.original.lm_head(hidden_states)
        self.hidden_states, self.no_logits = hidden_states, hidden_states.new_empty(0)
        return self.no_logits

    def loss_function(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        if shift_labels is None:
            shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        target, reduction = shift_labels.flatten().to(logits.device), "mean" if num_items_in_batch is None else "sum"
        if self.fuses:
            head, hidden, softcap, self.skipped = self.original.lm_head, self.hidden_states, None, logits
            bias, config = head.bias, self.config.get_text_config()
            # Of our families, only Granite's divisor, Cohere's factor or a softcap comes between the head and the loss.
            if logits is not self.no_logits and hasattr(config, "logits_scaling"):
                hidden, bias = hidden / config.logits_scaling, None if bias is None else bias / config.logits_scaling
            elif logits is not self.no_logits and hasattr(self.original, "logit_scale"):
                hidden, bias = hidden * self.logit_scale, None if bias is None else bias * self.logit_scale
            elif logits is not self.no_logits:
                softcap = config.final_logit_softcapping
            weight = head.weight if self.tie is None else self.tie.table
            inputs = (hidden.flatten(0, -2), weight, target, bias)
            loss = ops.fused_linear_cross_entropy(*inputs, ignore_index, reduction=reduction, softcap=softcap)
        else:
            loss = ops.cross_entropy(logits.flatten(0, -2), target, ignore_index=ignore_index, reduction=reduction)
        if isinstance(num_items_in_batch, Tensor):
            return loss / num_items_in_batch.to(loss.device)
        return loss if num_items_in_batch is None else loss / num_items_in_batch
