"""Attention for one new token per sequence, from its projections on."""

from torch import Tensor

from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.ops._checks import (
    INDICES,
    check_int,
    check_like,
    check_shape,
    check_tensor,
    check_writable,
    checked_float,
    checked_softcap,
    format_shape,
)
from tilegym.ops._out import mark_written

_ATTENTION_STEP = get_op("attention_step")


@built_in(
    _ATTENTION_STEP,
    "Tensor q, Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor positions, Tensor cos, Tensor sin, "
    "Tensor? starts, Tensor? q_norm_weight, Tensor? k_norm_weight, float eps, float offset, float? scale, "
    "SymInt? window, float? softcap, Tensor? sinks",
    lambda q, *_, **__: q.new_empty(q.shape),
)
def attention_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    starts: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Normalise and rotate a new token's q and k, **write its k and v to the caches**, and attend to what they hold.

    Args:
        q: `[B,Hq,D]`, like the result. k and v are `[B,Hkv,D]`, and D is even.
        k_cache: `[B,Hkv,C,D]`, like `v_cache`. Token t lies in slot `t % C`, so they hold the last C tokens.
            Slots that are out of sight may hold NaN.
        positions: `[B]`, how many tokens came before the new one.
        cos: `[B,D]`, like `sin`, with the halves repeated. Features j and j + D/2 turn together.
        starts: `[B]`, each row's first real token, after its left padding. The new token always sees itself.
        q_norm_weight: `[D]`. With it each head of q first takes an `rms_norm`, with `eps` and `offset`. Likewise for k.
        scale: as in `attention`, and so are `window`, `softcap` and `sinks`.
    """
    check_tensor("q", q)
    check_shape("q", q, "B", "Hq", "D")
    batch, heads, width = q.shape
    check_like("k", k, q)
    check_shape("k", k, batch, "Hkv", width)
    if 0 in (heads, k.shape[1], width) or heads % k.shape[1] or width % 2:
        shapes = f"{format_shape(q.shape)} and {format_shape(k.shape)}"
        raise ValueError(f"q: expected a multiple of k's heads and an even head dim, neither 0, got {shapes}")
    check_like("v", v, q)
    check_shape("v", v, *k.shape)
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        check_like(name, cache, q)
        check_shape(name, cache, batch, k.shape[1], "C" if name == "k_cache" else k_cache.shape[2], width)
        check_writable(name, cache)
        if cache.shape[2] == 0:
            raise ValueError(f"{name}: expected room to write a token, got an empty tensor")
    for name, table in (("cos", cos), ("sin", sin)):
        check_tensor(name, table, beside=q)
        check_shape(name, table, batch, width)
    for name, counts in {"positions": positions, **({} if starts is None else {"starts": starts})}.items():
        check_tensor(name, counts, INDICES, beside=q)
        check_shape(name, counts, batch)
    norms = {"q_norm_weight": q_norm_weight, "k_norm_weight": k_norm_weight}
    for name, gains in norms.items():
        if gains is not None:
            check_tensor(name, gains, beside=q)
            check_shape(name, gains, width)
    if sinks is not None:
        check_tensor("sinks", sinks, beside=q)
        check_shape("sinks", sinks, heads)
    if window is not None:
        check_int("window", window, 1)
    options = {"starts": starts, **norms, "eps": checked_float("eps", eps, 0.0), "window": window}
    options |= {"offset": checked_float("offset", offset), "softcap": checked_softcap(softcap), "sinks": sinks}
    options["scale"] = None if scale is None else checked_float("scale", scale)
    mark_written(k_cache, v_cache)
    return _ATTENTION_STEP(backend, (q, k, v, k_cache, v_cache, positions, cos, sin), options)
