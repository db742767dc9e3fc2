"""The scores are computed again in the backward pass, from q, k and two numbers per query."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilegym._layout import as_one_row, as_packed, empty_heads_like
from tilegym.backend.training import Choice, KernelFunction, Training, first_order, training_op

# `attention`'s options, then `attention_varlen`'s offsets. An int `q_offset` travels as `shift`.
_TENSORS = ("key_mask", "kv_lens", "q_offset", "segment_ids", "bias", "alibi_slopes", "cu_seqlens_q", "cu_seqlens_k")
_NUMBERS = ("causal", "scale", "window", "softcap", "shift", "return_lse")
_OPTIONS = (
    f"Tensor? sinks, {', '.join(f'Tensor? {name}' for name in _TENSORS)}, "
    "bool causal, float? scale, SymInt? window, float? softcap, SymInt? shift, bool return_lse"
)


@training_op(f"(Tensor q, Tensor k, Tensor v, {_OPTIONS}) -> (Tensor, Tensor?, Tensor)")
def attention_forward(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor | None, Tensor]:
    """The result, the LSE if it is to be returned, and `[2,B,Hq,Sq]`: each query's top score and sum of weights."""
    lse = q.new_empty(q.shape[:3], dtype=torch.float32) if options[-1] else None
    return empty_heads_like(q, v.shape[3]), lse, q.new_empty((2, *q.shape[:3]), dtype=torch.float32)


@training_op(
    f"(bool[] wanted, Tensor grad, Tensor? grad_lse, Tensor out, Tensor sums, Tensor q, Tensor k, Tensor v, {_OPTIONS})"
    " -> (Tensor?, Tensor?, Tensor?, Tensor?)"
)
def attention_backward(
    wanted: list[bool], grad: Tensor, grad_lse: Tensor | None, out: Tensor, sums: Tensor, *inputs: Any
) -> tuple[Tensor | None, ...]:
    """The gradients of q, k, v and the sinks."""
    operands = (empty_heads_like(x, x.shape[3]) if flag else None for flag, x in zip(wanted, inputs[:3], strict=False))
    return *operands, inputs[3].new_empty(inputs[3].shape) if wanted[3] else None


def flat_options(**options: Any) -> tuple[Any, ...]:
    """What those ops take after v. An option that is not given is None."""
    return tuple(map(options.get, ("sinks", *_TENSORS, *_NUMBERS)))


class Chosen(NamedTuple):
    """A backend, and what those ops take after v: for a caller that has an autograd node of its own."""

    choice: Choice
    tensors: tuple[Tensor | None, ...]
    numbers: tuple[Any, ...]

    @classmethod
    def of(cls, choice: Choice, options: dict[str, Any]) -> "Chosen":
        flat, count = flat_options(**_with_shift(options)), 1 + len(_TENSORS)
        return cls(choice, flat[:count], flat[count:])


def _with_shift(options: dict[str, Any]) -> dict[str, Any]:
    offset = options["q_offset"]
    return options if isinstance(offset, Tensor) else options | {"q_offset": None, "shift": offset}


class Attention(KernelFunction):
    @staticmethod
    def forward(
        ctx: Any, choice: Choice, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, options: dict[str, Any]
    ) -> tuple[Tensor, Tensor | None]:
        inputs = (q, k, v, sinks, *map(options.get, _TENSORS))
        ctx.choice, ctx.numbers = choice, tuple(map(options.get, _NUMBERS))
        out, lse, sums = attention_forward(choice, *inputs, *ctx.numbers)
        ctx.save_for_backward(out, sums, *inputs)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, list(ctx.needs_input_grad[1:5])
        grad = torch.zeros_like(saved[0]) if grad is None else grad
        return None, *attention_backward(ctx.choice, wanted, grad, grad_lse, *saved, *ctx.numbers), None


def _attention(choice: Choice, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor | tuple[Tensor, Tensor]:
    out, lse = Attention.apply(choice, q, k, v, options["sinks"], _with_shift(options))
    return out if lse is None else (out, lse)


def _attention_varlen(
    choice: Choice, q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, *_: int, **options: Any
) -> Tensor | tuple[Tensor, Tensor]:
    options |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    out, lse = Attention.apply(choice, *map(as_one_row, (q, k, v)), options["sinks"], options)
    return as_packed(out) if lse is None else (as_packed(out), lse.squeeze(0))


def _declines(*_: Any, **options: Any) -> str | None:
    for name in ("bias", "alibi_slopes"):
        if (value := options.get(name)) is not None and value.requires_grad:
            return f"it has no gradient for {name}"
    return None


ATTENTION_TRAINING = Training(_attention, (attention_forward, attention_backward), _declines)
ATTENTION_VARLEN_TRAINING = Training(_attention_varlen, (attention_forward, attention_backward), _declines)
