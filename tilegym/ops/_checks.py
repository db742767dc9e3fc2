"""Argument checks that the ops share. Each error names the argument and what was expected."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

FLOATS = frozenset((torch.float16, torch.bfloat16, torch.float32, torch.float64))
FLOAT8S = frozenset((torch.float8_e4m3fn, torch.float8_e5m2))
INDICES = frozenset((torch.int32, torch.int64))
MASKS = INDICES | {torch.bool, torch.uint8}
ACTIVATIONS = ("silu", "gelu", "gelu_tanh")

# NVIDIA's TileGym picks a kernel variant with these. They change a result by rounding at most.
# Most of those that have a position there are parameters of their ops instead.
_OPS_BY_VARIANT_KEYWORD = {
    "use_tma": "softmax bmm group_gemm w8a8_block_fp8_matmul",
    "use_chunked": "softmax",
    "use_multi_wave": "softmax",
    "use_online": "softmax",
    "mode": "rms_norm",
    "kernel_configs": "fmha fmha_varlen fmha_variant mla sparse_mla matmul bmm group_gemm w8a8_block_fp8_matmul "
    "linear_gluact_linear moe_actgrad_bwd attention_sink_interface",
    "has_backward": "fmha",
    "use_autotune": "gemma_attention",
    "persistent": "recurrent_gated_delta_rule",
    "cfg": "mhc_gemm_rms_scale",
    "w_nt": "mhc_gemm_rms_scale",
    "occupancy": "nvfp4_quantize",
    "kernel_type": "silu_and_mul",
}

# transformers hands a model's own keywords on to the functions that it calls. Only the second kind bears on a result.
_MODEL_KEYWORDS = frozenset(
    [
        "use_cache",
        "cache_position",
        "position_ids",
        "is_causal",
        "num_items_in_batch",
        "return_dict",
        "max_length_q",
        "max_length_k",
        "output_attentions",
        "output_hidden_states",
        "output_router_logits",
    ]
)
_PACKING_KEYWORDS = frozenset(("cu_seqlens", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx"))


def check_tensor(
    name: str, value: object, dtypes: frozenset[torch.dtype] = FLOATS, *, beside: Tensor | None = None
) -> None:
    """`value` is a dense tensor with one of `dtypes`, on the device of `beside`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name}: expected dtype {' or '.join(sorted(map(str, dtypes)))}, got {value.dtype}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name}: expected a dense tensor, got a sparse or nested one")
    if beside is not None and value.device != beside.device:
        raise ValueError(f"{name}: expected device {beside.device}, as the first argument has, got {value.device}")


def check_like(name: str, value: Tensor, first: Tensor) -> None:
    """`value` has the dtype and device of the op's first argument."""
    check_tensor(name, value, FLOAT8S if first.dtype in FLOAT8S else FLOATS, beside=first)
    if value.dtype != first.dtype:
        raise TypeError(f"{name}: expected dtype {first.dtype}, as the first argument has, got {value.dtype}")


def check_shape(name: str, value: Tensor, *expected: int | str) -> None:
    """`value` has this shape, where a str names a size that is free."""
    shape = value.shape
    matches = len(shape) == len(expected)
    for size, wanted in zip(shape, expected):  # noqa: B905 (ranks may differ)
        matches = matches and (isinstance(wanted, str) or size == wanted)
    if not matches:
        raise ValueError(f"{name}: expected shape {format_shape(expected)}, got {format_shape(shape)}")


def check_writable(name: str, value: Tensor) -> None:
    if any(stride == 0 and size > 1 for stride, size in zip(value.stride(), value.shape, strict=True)):
        raise ValueError(f"{name}: expected a tensor that can be written, got an expanded one")


def check_slots(sources: Tensor, targets: Tensor, first: Tensor) -> None:
    """Each row of the op's first argument has a slot of a pool to read, and one to write."""
    for name, slots in (("sources", sources), ("targets", targets)):
        check_tensor(name, slots, INDICES, beside=first)
        check_shape(name, slots, first.shape[0])


def check_documents(seq_idx: Tensor | None, first: Tensor, batch: int, tokens: int) -> None:
    """If documents are packed, each token has a number."""
    if seq_idx is not None:
        check_tensor("seq_idx", seq_idx, INDICES, beside=first)
        check_shape("seq_idx", seq_idx, batch, tokens)


def check_has_features(name: str, value: Tensor) -> None:
    if value.ndim == 0:
        raise ValueError(f"{name}: expected at least one dimension, got a scalar")


def check_int(name: str, value: int, minimum: int, maximum: int | None = None) -> None:
    if not isinstance(value, (int, torch.SymInt)) or isinstance(value, bool):
        raise TypeError(f"{name}: expected an int, got {type(value).__name__}")
    if value < minimum or (maximum is not None and value > maximum):
        bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
        raise ValueError(f"{name}: expected an int {bounds}, got {value}")


def checked_float(name: str, value: float, minimum: float = -math.inf) -> float:
    if not isinstance(value, (float, int)) or isinstance(value, bool):
        raise TypeError(f"{name}: expected a float, got {type(value).__name__}")
    if not (-math.inf < value < math.inf and value >= minimum):
        bound = "" if minimum == -math.inf else f" of at least {minimum}"
        raise ValueError(f"{name}: expected a finite float{bound}, got {value}")
    return float(value)


def checked_softcap(softcap: float | None) -> float | None:
    if softcap is not None and checked_float("softcap", softcap) <= 0:
        raise ValueError(f"softcap: expected a positive float or None, got {softcap}")
    return None if softcap is None else float(softcap)


def check_flag(name: str, value: bool) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name}: expected a bool, got {type(value).__name__}")


def check_choice(name: str, value: str, known: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in known:
        raise ValueError(f"{name}: expected one of {known}, got {value!r}")


def check_activation(activation: str, known: tuple[str, ...] = ACTIVATIONS) -> None:
    check_choice("activation", activation, known)


def check_variants(op: str, keywords: dict[str, Any]) -> None:
    for keyword in keywords:
        if op not in _OPS_BY_VARIANT_KEYWORD.get(keyword, "").split():
            raise TypeError(f"{op}() got an unexpected keyword argument {keyword!r}")


def as_keywords(
    op: str, before: int, placed: Sequence[Any], names: Sequence[str], given: Collection[str]
) -> dict[str, Any]:
    """The positional arguments after the first `before`, by their `names`. `given` has the call's own keywords."""
    if len(placed) > len(names):
        raise TypeError(f"{op}() takes at most {before + len(names)} positional arguments, got {before + len(placed)}")
    for name in names[: len(placed)]:
        if name in given:
            raise TypeError(f"{op}() got multiple values for argument {name!r}")
    return dict(zip(names, placed))  # noqa: B905 (the last ones may be left out)


def input_or_x(op: str, input: Any, keywords: dict[str, Any]) -> Tensor:
    """The checked first argument of an op that NVIDIA's TileGym declares with `x`, and implements with `input`."""
    check_variants(op, {name: value for name, value in keywords.items() if name != "x" or input is not None})
    input = keywords.get("x", input)
    check_tensor("x" if keywords else "input", input)
    return input


def check_variants_and_extras(op: str, keywords: dict[str, Any]) -> None:
    """For an op that can stand in for a function of transformers."""
    for keyword, value in keywords.items():
        if keyword in _PACKING_KEYWORDS:
            if value is not None:
                raise TypeError(f"{keyword}: expected None; chunk_gated_delta_rule takes packed documents, as seq_idx")
        elif keyword not in _MODEL_KEYWORDS:
            check_variants(op, {keyword: value})


def autocast(*values: Any) -> tuple[Any, ...]:
    """Cast the operands of a matrix product as `torch.autocast`, if it is on, would for torch's own."""
    first = values[0]
    if not isinstance(first, Tensor) or first.is_meta or not torch.is_autocast_enabled(first.device.type):
        return values
    dtype = torch.get_autocast_dtype(first.device.type)
    eligible = (torch.float16, torch.bfloat16, torch.float32)
    return tuple(v.to(dtype) if isinstance(v, Tensor) and v.dtype in eligible else v for v in values)


def format_shape(shape: Sequence[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"
