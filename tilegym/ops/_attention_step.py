"""Attention for a sequence's new token, or its few, from its projections on."""

from torch import Tensor

from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.ops._buckets import Buckets, head_sizes
from tilegym.ops._checks import (
    INDICES,
    check_flag,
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
_MAX_SLOTS = 2**29  # kernels add slots in int32


@built_in(
    _ATTENTION_STEP,
    "Tensor q, Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor positions, Tensor cos, Tensor sin, "
    "Tensor? starts, Tensor? q_norm_weight, Tensor? k_norm_weight, float eps, float offset, float? scale, "
    "SymInt? window, float? softcap, Tensor? sinks, Tensor? block_table, bool interleaved, Tensor? gate, "
    "int query_length",
    lambda q, *_, **__: q.new_empty(q.shape),
    buckets=Buckets(head_sizes, options=()),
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
    block_table: Tensor | None = None,
    interleaved: bool = False,
    gate: Tensor | None = None,
    query_length: int = 1,
    backend: str | None = None,
) -> Tensor:
    """Normalise and rotate a new token's q and k, **write its k and v to the caches**, and attend to what they hold.

    The kernel takes head dims up to 512. It has no backward kernel. Under `torch.compile` the `pytorch` backend serves
    it, so that the compiler sees the write.

    Args:
        q: `[B,Hq,D]`, in any float dtype. D is even.
        k, v: `[B,Hkv,D]` in q's dtype.
        k_cache, v_cache: `[B,Hkv,C,D]` in q's dtype. Token t lies in slot `t % C`, so a query sees at most the last C
            tokens. Slots that it does not see may hold NaN.
        positions: `[B]`, int32 or int64: how many tokens came before the new one.
        cos: `[B,R]`, like `sin`, with the halves repeated. Features j and j + R/2 rotate together, and those from R on
            pass through.
        starts: `[B]`, each row's first real token, after its left padding. The new token always sees itself.
        q_norm_weight, k_norm_weight: `[D]`. With one, each head takes an `rms_norm` before RoPE, with `eps` and
            `offset`.
        scale: as in `attention`, and so are `window`, `softcap` and `sinks`.
        block_table: `[B,N]`, int32 or int64. With it the caches are pages, `[P,Hkv,page,D]`, and a row has C = N * page
            slots: slot s lies at `s % page` in page `block_table[b, s // page]`. Entries past a row's length may name
            any page, and one out of range counts as the nearest. Rows may share every page but the one that they write.
        interleaved: features 2j and 2j + 1 rotate together, by entry j of `cos` and `sin`, as in `rope`.
        gate: like q. Its sigmoid multiplies the result.
        query_length: with a `block_table`, so many neighbouring rows are one sequence's next tokens, as in a draft.
            Their rows of the table have to be equal, and their positions to rise by one. Each then sees those before
            it. None may take a slot that another sees an older token in.

    Returns:
        `[B,Hq,D]` in q's dtype.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape.

    Example:
        >>> pool = torch.zeros(8, 2, 16, 2, 64)  # 8 pages of keys and values: 16 tokens of 2 heads each
        >>> k_cache, v_cache = pool.transpose(2, 3).unbind(1)
        >>> q, k, v = torch.randn(1, 18, 64).split((14, 2, 2), 1)
        >>> cos, sin = torch.ones(1, 16), torch.zeros(1, 16)  # 16 of the 64 features rotate
        >>> table = torch.tensor([[5, 2, 0, 0]], dtype=torch.int32)
        >>> out = ops.attention_step(q, k, v, k_cache, v_cache, torch.tensor([19]), cos, sin, block_table=table)
        >>> torch.equal(v_cache[2, :, 3], v[0])  # token 19 is the fourth of the second page
        True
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
    check_like("k_cache", k_cache, q)
    check_shape("k_cache", k_cache, batch if block_table is None else "P", k.shape[1], "C", width)
    if k_cache.shape[2] == 0 or (batch and k_cache.shape[0] == 0):
        raise ValueError("k_cache: expected room to write a token, got an empty tensor")
    check_like("v_cache", v_cache, q)
    check_shape("v_cache", v_cache, *k_cache.shape)
    check_writable("k_cache", k_cache)
    check_writable("v_cache", v_cache)
    if block_table is not None:
        check_tensor("block_table", block_table, INDICES, beside=q)
        check_shape("block_table", block_table, batch, "N")
        if not 0 < block_table.shape[1] * k_cache.shape[2] <= _MAX_SLOTS:
            raise ValueError(f"block_table: expected pages for 1 to {_MAX_SLOTS} tokens, got {block_table.shape[1]}")
    check_tensor("cos", cos, beside=q)
    check_shape("cos", cos, batch, "R")
    if cos.shape[1] % 2 or not 2 <= cos.shape[1] <= width:
        raise ValueError(f"cos: expected an even width from 2 to the head dim {width}, got {cos.shape[1]}")
    check_tensor("sin", sin, beside=q)
    check_shape("sin", sin, *cos.shape)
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
    if gate is not None:
        check_like("gate", gate, q)
        check_shape("gate", gate, *q.shape)
    check_flag("interleaved", interleaved)
    check_int("query_length", query_length, 1)
    if query_length > 1 and (block_table is None or batch % query_length):
        raise ValueError(
            f"query_length: expected 1, or a `block_table` and a divisor of {batch} rows, got {query_length}"
        )
    if window is not None:
        check_int("window", window, 1)
    options = {"starts": starts, **norms, "eps": checked_float("eps", eps, 0.0), "window": window}
    options |= {"offset": checked_float("offset", offset), "softcap": checked_softcap(softcap), "sinks": sinks}
    options |= {"scale": None if scale is None else checked_float("scale", scale), "block_table": block_table}
    options |= {"interleaved": interleaved, "gate": gate, "query_length": query_length}
    mark_written(k_cache, v_cache)
    return _ATTENTION_STEP(backend, (q, k, v, k_cache, v_cache, positions, cos, sin), options)
