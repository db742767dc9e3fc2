"""A random call of each op: a function of a `Drawing`, named as the op is, that gives `(args, kwargs)`."""

import torch

from tests.calls.moe_step import sure_router
from tests.helpers import DEVICE
from tilegym import ops
from tilegym.testing.quantized import EXPERT_VARIANTS, VARIANTS, random_weight

GATES = ("silu", "gelu", "gelu_tanh")
E4M3 = torch.float8_e4m3fn
EPS = 1e-5


def _rows(d, most=600):
    return *[d.number(1, 2)] * d.flag(), d.size(70), d.size(most)


def _blocks(size, block=128):
    return -(-size // block)


def softmax(d):
    if d.is_for_cuda:
        return (d.normal(d.size(9), 8 * d.size(20000), std=3),), {}
    if d.flag():
        return (d.normal(d.size(70), d.size(17), std=3),), {"dim": 0}
    return (d.normal(*_rows(d) if d.flag() else (d.number(1, 3), d.size(40000)), std=3),), {}


def rms_norm(d):
    shape = _rows(d) if d.flag() else (d.number(1, 3), d.size(20000))
    inner = shape[-d.number(1, 2) :]
    weight = d.normal_or_none(*inner)
    options = {} if weight is None else d.some(offset=1.0)
    return (d.normal(*shape), inner, weight, EPS, d.normal_or_none(*inner)), options


def add_rms_norm(d):
    shape = _matrix(d, 1) if d.is_for_cuda else _rows(d)
    return (d.normal(*shape), d.normal(*shape), d.normal(shape[-1]), EPS), d.some(offset=1.0)


rms_norm_add = add_rms_norm


def gated_rms_norm(d):
    shape = _rows(d)
    return (d.normal(*shape), d.normal(*shape), d.normal_or_none(shape[-1]), EPS), {}


def layer_norm(d):
    shape = (d.number(1, 3), d.size(20), d.size(300))
    start, end = d.choice((2, 3), (1, 3), (1, 2))
    weight, bias = (d.normal_or_none(*shape[start:end]) for _ in range(2))
    shift = 0.0 if weight is None else d.choice(0.0, 1.0)
    return (d.normal(*shape), start, end, weight, bias, 0.01, shift), d.some(return_statistics=True)


def rope(d):
    batch, tokens, half = d.number(1, 2), d.size(70), d.size(65)
    rotated, table_batch = d.number(1, half), d.choice(1, batch)
    angles, repeats = torch.randn(table_batch, tokens, rotated), d.choice(1, 2)
    tables = [d.laid_out(table.repeat(1, 1, repeats)) for table in (angles.cos(), angles.sin())]
    q, k = (d.normal(batch, d.number(1, 5), tokens, 2 * half) for _ in range(2))
    return (q, k, *tables), {"rotary_dim": 2 * rotated, **d.some(interleaved=True)}


def gated_activation(d):
    shape = _rows(d)
    return (d.normal(*shape), d.normal(*shape)), {"activation": d.choice(*GATES)}


def silu_and_mul(d):
    return (d.normal(d.size(70), 2 * d.size(600)),), {}


def geglu(d):
    return (d.normal(2 * d.size(40), 2 * d.size(300)), d.choice(-1, 0), d.choice("none", "tanh")), {}


def gelu(d):
    return (d.normal(*_rows(d), std=2), d.choice("none", "tanh")), {}


def relu(d):
    return (d.normal(*_rows(d)),), {}


def dropout(d):
    return (d.normal(*_rows(d)), d.number(-(2**63), 2**64 - 1), d.choice(0.1, 0.0, 0.5, 1.0)), {}


def _factors(d, batch, transposes):
    m, n, k = d.size(270), d.size(270), d.size(270)
    a, b = ((*batch, *shape[:: -1 if flag else 1]) for shape, flag in zip([(m, k), (k, n)], transposes, strict=True))
    return d.normal(*a), d.normal(*b, std=k**-0.5)


def matmul(d):
    if d.is_for_cuda:
        m, n, k = d.size(270), 16 * d.size(17), 16 * d.size(17)
        return (d.normal(m, k, dtype=E4M3), d.normal(n, k, std=k**-0.5, dtype=E4M3), False, True), {}
    transposes = d.flag(), d.flag()
    return (*_factors(d, (), transposes), *transposes), {}


def bmm(d):
    transposes = d.flag(), d.flag()
    return (*_factors(d, (d.number(1, 3),), transposes), *transposes), {}


def group_gemm(d):
    transposed = d.flag()
    pairs = [_factors(d, (), (False, transposed)) for _ in range(d.number(1, 3))]
    return tuple(map(list, zip(*pairs, strict=True))), {"transpose_b": transposed}


def ragged_bmm(d):
    rows, groups, k, n, transposed = d.size(300), d.number(1, 5), d.size(140), d.size(140), d.flag()
    b = d.normal(groups, *((n, k) if transposed else (k, n)), std=k**-0.5)
    return (d.normal(rows, k), b, d.offsets(groups, rows)), {"transpose_b": transposed}


def transpose(d):
    return (d.normal(d.size(300), d.size(300)),), {}


def _tokens(d):
    """One and a few have kernels of their own."""
    return d.size(d.choice(1, 17, 270))


def _matrix(d, tokens):
    """The rows and depth of a product's input."""
    return (1, 8 * d.size(600)) if d.is_for_cuda else (tokens, d.size(600))


def linear(d):
    (m, k), n = _matrix(d, _tokens(d)), d.size(270)
    options = d.some(activation=lambda: d.choice(*GATES), residual=lambda: d.normal(m, n))
    return (d.normal(m, k), d.weight(n, k), d.normal_or_none(n)), options


def gated_linear(d):
    (m, k), n = _matrix(d, _tokens(d)), d.size(270)
    return (d.normal(m, k), d.weight(n, k), d.weight(n, k)), {"activation": d.choice(*GATES)}


def _normed(d):
    m, k = _matrix(d, d.size(d.choice(1, 64)))
    return k, (d.normal(m, k), d.normal(k), EPS)


def norm_linear(d):
    (k, normed), n = _normed(d), d.size(140)
    return (*normed, d.weight(n, k), d.normal_or_none(n)), d.some(offset=1.0)


def norm_gated_linear(d):
    (k, normed), n = _normed(d), d.size(140)
    return (*normed, d.weight(n, k), d.weight(n, k)), d.some(offset=1.0, activation="gelu_tanh")


def norm_qkv(d):
    (k, normed), widths = _normed(d), [d.size(140), *[d.size(70)] * 2]
    biases = [d.normal(n) for n in widths] if d.flag() else []
    return (*normed, *(d.weight(n, k) for n in widths), *biases), d.some(offset=1.0)


def per_token_group_quant_fp8(d):
    return (d.normal(*_rows(d)), d.choice(128, 32, 48)), {}


def rms_norm_quant_fp8(d):
    x = d.normal(*_rows(d))
    return (x, d.normal(x.shape[-1]), 0.01, d.choice(128, 48, 2**14)), {"offset": d.choice(0.0, 1.0)}


def nvfp4_quantize(d):
    return (d.normal(d.size(140), 16 * d.size(20)), d.choice(1.0, 300.0)), {}


def _scaled_float8(d, weights):
    m, n, k, block = d.size(270), d.size(270), d.size(400), [d.choice(128, 1, 48), d.choice(128, 32, 512)]
    if d.is_for_cuda:
        n, k, block = 8 * _blocks(n, 8), 16 * _blocks(k, 16), block if block[1] == 512 else [128, 128]
    values = (d.normal(rows, k, dtype=E4M3) for rows in (m, *[n] * weights))
    scales = (d.uniform(0.1, 0.3, rows, _blocks(k, block[1])) for rows in (m, *[_blocks(n, block[0])] * weights))
    return *values, *scales, block, d.dtype


def w8a8_block_fp8_matmul(d):
    args = _scaled_float8(d, 1)
    m, n = len(args[0]), len(args[1])
    return args, d.some(bias=lambda: d.normal(n), residual=lambda: d.normal(m, n))


def w8a8_gated_matmul(d):
    return _scaled_float8(d, 2), {"activation": d.choice("silu", "gelu", "gelu_tanh", "relu")}


def _heads(d):
    kv_heads = d.number(1, 2)
    return kv_heads * d.choice(1, 2, 7), kv_heads


def _scoring(d, heads):
    per_head = d.some(sinks=lambda: d.normal(heads), alibi_slopes=lambda: d.uniform(0, 0.1, heads))
    return d.some(causal=True, scale=0.1, window=lambda: d.size(140), softcap=2.0, return_lse=True) | per_head


def attention(d):
    batch, (heads, kv_heads), queries, keys = d.number(1, 2), _heads(d), _tokens(d), d.size(300)
    if d.is_for_cuda:
        d.dtype, dims = d.choice(torch.bfloat16, torch.float16), [d.choice(64, 128)] * 2
        options = d.some(causal=True, scale=0.1, return_lse=True)
    else:
        dims = [d.size(260)] * 2 if d.flag() else [d.size(140), d.size(140)]
        options = _scoring(d, heads) | d.some(
            kv_lens=lambda: d.integers(0, keys, batch),
            key_mask=lambda: d.laid_out(torch.rand(batch, keys) < 0.7, torch.bool),
            segment_ids=lambda: d.indices(torch.randint(3, (batch, keys)).sort().values),
            bias=lambda: d.normal(d.choice(1, batch), d.choice(1, heads), queries, keys),
        )
    options |= d.some(q_offset=lambda: d.number(-3, keys) if d.is_for_cuda or d.flag() else d.integers(-3, keys, batch))
    k, v = (d.normal(batch, kv_heads, keys, dim) for dim in dims)
    return (d.normal(batch, heads, queries, dims[0]), k, v), options


def attention_varlen(d):
    (heads, kv_heads), queries, keys, dim, count = _heads(d), d.size(200), d.size(300), d.size(140), d.number(1, 4)
    q, k, v = d.normal(queries, heads, dim), d.normal(keys, kv_heads, dim), d.normal(keys, kv_heads, dim)
    return (q, k, v, d.offsets(count, queries), d.offsets(count, keys), queries, keys), _scoring(d, heads)


def attention_step(d):
    batch, (heads, kv_heads), dim, room = d.number(1, 3), _heads(d), 2 * d.size(130), d.size(600)
    dim = d.choice(64, 128, 256) if d.is_for_cuda else dim
    angles = torch.randn(batch, dim // 2).repeat(1, 2)
    new = [d.normal(batch, count, dim) for count in (heads, kv_heads, kv_heads)]
    caches = [d.normal(batch, kv_heads, room, dim) for _ in range(2)]
    options = d.some(starts=lambda: d.integers(0, room, batch), window=lambda: d.size(140), softcap=2.0, scale=0.1)
    options |= d.some(sinks=lambda: d.normal(heads), interleaved=True, gate=lambda: d.normal(batch, heads, dim))
    options |= {"q_norm_weight": d.normal(dim), "k_norm_weight": d.normal(dim)} if d.flag() else {}
    tables = d.laid_out(angles.cos()), d.laid_out(angles.sin())
    positions = d.integers(0, 2 * room, batch)
    if d.is_for_cuda:  # each row's cache is a page
        options |= {"starts": None, "block_table": torch.arange(batch, dtype=torch.int32, device=DEVICE)[:, None]}
        positions = positions.int()
    return (*new, *caches, positions, *tables), options


def _pages(d, count, page, heads, dim):
    dtype = d.choice(d.dtype, d.dtype, E4M3)
    scales = d.some(k_scale=lambda: d.uniform(0.5, 2, heads), v_scale=lambda: d.uniform(0.5, 2, 1))
    return [d.normal(count, page, heads, dim, dtype=dtype) for _ in range(2)], scales


def paged_attention(d):
    batch, (heads, kv_heads), dim, page, per_row = d.number(1, 3), _heads(d), d.size(140), d.size(48), d.size(9)
    pages, scales = _pages(d, 7, page, kv_heads, dim)
    tables = d.integers(0, 6, batch, per_row), d.integers(0, per_row * page, batch)
    return (d.normal(batch, heads, d.size(d.choice(1, 70)), dim), *pages, *tables), _scoring(d, heads) | scales


def write_kv_pages(d):
    tokens, heads, dim, page = d.size(40), d.number(1, 3), d.size(140), d.size(48)
    pages, scales = _pages(d, _blocks(tokens, page) + 1, page, heads, dim)
    slots = d.indices(torch.randperm(tokens + page)[:tokens] - 1)
    return (d.normal(tokens, heads, dim), d.normal(tokens, heads, dim), *pages, slots), scales


def _latents(d, queries, keys):
    batch, (heads, kv_heads), dim, rotated = d.number(1, 2), _heads(d), d.size(140), d.size(64)
    shapes = [(heads, queries, dim), (kv_heads, keys, dim), (kv_heads, keys, d.size(140))]
    return [d.normal(batch, *shape) for shape in (*shapes, (heads, queries, rotated), (1, keys, rotated))]


def mla(d):
    return (*_latents(d, d.size(200), d.size(200)), d.flag()), {}


def sparse_mla(d):
    queries, keys = d.size(17), d.size(200)
    q, k, v, qpe, kpe = _latents(d, queries, keys)
    return (q, k, v, d.integers(-1, keys, q.shape[0], queries, k.shape[1], d.size(70)), qpe, kpe, d.flag()), {}


def mla_decoding(d):
    batch, counts, dims = d.number(1, 3), (d.size(70), d.size(600)), (d.size(512), d.size(64))
    return tuple(d.normal(batch, count, dim) for count in counts for dim in dims), {}


def splitk_reduce(d):
    shape = d.number(1, 2), d.size(9), d.size(70)
    return (d.normal(*shape, d.size(300)), d.uniform(-9, 9, *shape)), {}


def _targets(d, tokens, classes):
    """The first is never ignored, or a mean could be NaN."""
    is_ignored = (torch.rand(tokens) < 0.3) & (torch.arange(tokens) > 0)
    return d.indices(torch.randint(classes, (tokens,)).masked_fill(is_ignored, -100))


def cross_entropy(d):
    tokens, classes = d.size(17), d.size(5000) * (8 if d.is_for_cuda else 1)
    options = d.some(softcap=3.0, label_smoothing=0.1) | {"reduction": d.choice("mean", "sum", "none")}
    return (d.normal(tokens, classes, std=2), _targets(d, tokens, classes)), options


def fused_linear_cross_entropy(d):
    tokens, hidden, classes = d.size(70), d.size(140), d.size(600)
    layer = d.normal(tokens, hidden), d.weight(classes, hidden), _targets(d, tokens, classes)
    rest = d.normal_or_none(classes), -100, d.choice(None, 16, 33), d.choice("mean", "sum", "none")
    return (*layer, *rest), d.some(softcap=3.0, label_smoothing=0.1)


def fused_linear_log_probs(d):
    tokens, hidden, classes = d.size(70), d.size(140), d.size(600)
    layer = d.normal(tokens, hidden), d.weight(classes, hidden), _targets(d, tokens, classes), d.normal_or_none(classes)
    return layer, d.some(temperature=0.7, softcap=3.0, return_entropy=True)


def fused_linear_divergence(d):
    tokens, classes, widths = d.size(70), 8 + d.size(600), (8 + d.size(140), 8 + d.size(140))
    heads = tuple(x for width in widths for x in (d.normal(tokens, width), d.weight(classes, width)))
    options = d.some(temperature=0.7, student_softcap=3.0, teacher_softcap=5.0)
    return heads, options | {"beta": d.choice(0.0, 0.1, 0.5, 0.9, 1.0)}


def topk_router(d):
    groups, each = d.number(1, 4), d.size(64)
    options = d.some(normalize=True, scoring="sigmoid", scale=2.5, bias=lambda: d.uniform(0, 0.1, groups * each))
    options |= {"groups": groups, "top_groups": d.number(1, groups)} if d.number(0, 3) == 3 else {}
    return (d.normal(d.size(140), groups * each), d.number(1, min(each, 8))), options


def moe_step(d):
    tokens, experts = 1 if d.is_for_cuda else _tokens(d), d.number(1, 9)
    hidden, inner, shared = (8 * d.size(40) if d.is_for_cuda else 8 + d.size(140) for _ in range(3))
    router = d.laid_out(sure_router(experts, hidden, torch.float32).cpu())
    layers = router, d.weight(experts, 2 * inner, hidden), d.weight(experts, hidden, inner)
    options = d.some(normalize=True) | {"activation": d.choice(*GATES)}
    shapes = {"gate": (shared, hidden), "up": (shared, hidden), "down": (hidden, shared), "router": (1, hidden)}
    options |= {f"shared_{name}_weight": d.weight(*shapes[name]) for name in list(shapes)[: d.choice(0, 3, 4)]}
    return (d.normal(tokens, hidden), d.normal(hidden), EPS, *layers, d.number(1, min(experts, 3))), options


def fused_moe(d):
    tokens, hidden, inner, experts, top_k = _tokens(d), d.size(140), d.size(140), d.number(1, 9), d.number(1, 3)
    layers = d.weight(experts, 2 * inner, hidden), d.weight(experts, hidden, inner)
    routing = d.uniform(0, 1, tokens, top_k), d.integers(-1, experts, tokens, top_k)
    options = {"activation": d.choice(*GATES)}
    if d.number(0, 3) == 3:
        biases = {"w1_bias": lambda: d.normal(experts, 2 * inner), "w2_bias": lambda: d.normal(experts, hidden)}
        options = d.some(**biases, interleaved=True, limit=1.0, alpha=1.702, up_offset=1.0)
    return (d.normal(tokens, hidden), *layers, *routing), options


def moe_align_block_size(d):
    experts = d.size(300)
    return (d.integers(-1, experts, d.size(600), d.number(1, 8)), d.size(128), experts), {}


def sorted_expert_matmul(d):
    tokens, n, k, experts, top_k, block = d.size(70), d.size(140), d.size(140), d.size(9), d.size(3), d.size(130)
    lists = ops.moe_align_block_size(d.integers(-1, experts, tokens, top_k), block, experts, backend="pytorch")[:3]
    options = {"top_k": top_k, **d.some(topk_weights=lambda: d.uniform(0, 1, tokens * top_k))}
    return (d.normal(tokens, k), d.weight(experts, n, k), *lists, block), options


def expert_activation_backward(d):
    tokens, rows, hidden, inner, experts, gated = d.size(40), d.size(140), d.size(140), d.size(140), d.size(5), d.flag()
    tensors = d.normal(tokens, hidden), d.normal(rows, inner * (1 + gated)), d.weight(experts, inner, hidden)
    tables = d.offsets(experts, rows), d.integers(-1, tokens, rows), d.indices(torch.randperm(rows))
    options = {"gated": gated, "activation": d.choice(*GATES, "relu", "relu_squared")}
    return (*tensors, d.uniform(0, 1, rows), *tables), options


def _documents(d, batch, tokens):
    return d.indices((torch.rand(batch, tokens) < 0.1).cumsum(1))


def _delta_rule(d, tokens):
    batch, heads, features, width = d.number(1, 2), d.number(1, 2), d.size(130), d.size(130)
    shape = batch, tokens, heads * d.number(1, 2)
    q, k = (d.normal(batch, tokens, heads, features, std=0.3 * features**-0.5) for _ in range(2))
    options = d.some(
        use_qk_l2norm_in_kernel=True, initial_state=lambda: d.uniform(-1, 1, batch, shape[2], features, width)
    )
    inputs = q, k, d.normal(*shape, width), d.uniform(-0.3, 0, *shape), d.uniform(0, 1, *shape)
    return inputs, {"output_final_state": True, **options}


def chunk_gated_delta_rule(d):
    inputs, options = _delta_rule(d, d.size(200))
    return inputs, options | d.some(seq_idx=lambda: _documents(d, *inputs[0].shape[:2]))


def recurrent_gated_delta_rule(d):
    return _delta_rule(d, d.size(9))


def mamba2_chunk_forward(d):
    batch, tokens, groups, features, width = d.number(1, 2), d.size(200), d.number(1, 2), d.size(130), d.size(70)
    heads = groups * d.number(1, 2)
    b, c = (d.normal(batch, tokens, groups, features, std=features**-0.25) for _ in range(2))
    x, dt = d.normal(batch, tokens, heads, width), d.uniform(0, 0.5, batch, tokens, heads)
    state = d.uniform(-1, 1, batch, heads, width, features)
    return (x, d.uniform(-0.5, 0, heads), b, c, d.uniform(-1, 1, heads), dt, state), {}


def mamba2_chunk_backward(d):
    inputs, _ = mamba2_chunk_forward(d)
    return (*inputs, d.normal(*inputs[0].shape), d.uniform(-1, 1, *inputs[6].shape)), {}


def causal_conv1d_update(d):
    batch, channels, taps = d.number(1, 2), d.size(300), d.number(1, 8)
    x, state = d.normal(batch, channels, d.size(70)), d.normal(batch, channels, max(taps - 1, 1) + d.number(0, 2))
    return (x, state, d.weight(channels, taps), d.normal_or_none(channels)), d.some(activation="silu")


def causal_conv1d(d):
    (x, state, *rest), options = causal_conv1d_update(d)
    return (x, *rest), options | d.some(initial_state=state, seq_idx=lambda: _documents(d, *x.shape[::2]))


def _slots(d, batch):
    """For a pool of `batch + 2`. Rows have a target of their own or none, and may share the last slot as a source."""
    targets = torch.randperm(batch + 1)[:batch].where(torch.rand(batch) < 0.8, -1)
    others = torch.tensor([-1, batch + 1, batch + 2])[torch.randint(3, (batch,))]
    return d.indices(targets.where(torch.rand(batch) < 0.5, others)), d.indices(targets)


def causal_conv1d_step(d):
    batch, channels, taps = d.size(9), d.size(600), d.number(1, 8)
    gates = d.some(in_gate=lambda: d.normal(batch, channels), out_gate=lambda: d.normal(batch, channels))
    inputs = d.normal(batch, channels), d.normal(batch + 2, channels, taps), *_slots(d, batch)
    return (*inputs, d.weight(channels, taps), d.normal_or_none(channels)), gates | d.some(activation=d.choice(*GATES))


def gated_delta_rule_step(d):
    batch, key_heads, features, width = d.size(9), d.number(1, 2), d.size(130), d.size(130)
    heads = key_heads * d.number(1, 2)
    q, k = (d.normal(batch, key_heads, features) for _ in range(2))
    v, a, b, z = (d.normal(batch, heads, *last) for last in ([width], [], [], [width]))
    weights = (d.normal(size, dtype=d.choice(d.dtype, torch.float32)) for size in (heads, heads, width))
    return (q, k, v, a, b, z, d.uniform(-1, 1, batch + 2, heads, features, width), *_slots(d, batch), *weights, EPS), {}


def latent_attention_step(d):
    batch, heads, latent, pairs, plain, width = d.size(9), d.size(33), d.size(512), d.size(32), d.size(130), d.size(130)
    page, per_row, angles = d.choice(16, 16, d.size(48)), d.size(17), torch.randn(batch, pairs)
    new = d.normal(batch, heads, plain + 2 * pairs), d.normal(batch, latent + 2 * pairs)
    table = d.indices(torch.randperm(batch * per_row).view(batch, per_row))
    cache = d.normal(batch * per_row, page, latent + 2 * pairs), table, d.integers(0, per_row * page - 1, batch)
    tables = (d.laid_out(x, torch.float32) for x in (angles.cos(), angles.sin()))
    weights = d.normal(latent), EPS, d.weight(heads * (plain + width), latent)
    return (*new, *cache, *tables, *weights), {"scale": (plain + 2 * pairs) ** -0.5}


def top_k_top_p(d):
    rows, vocabulary = d.size(9), d.size(d.choice(600, 20000))
    top_k = d.choice(None, d.size(70), d.size(vocabulary), d.integers(-1, 300, rows))
    top_p = d.choice(None, 0.8137, d.uniform(0, 1.1, rows))
    return (d.normal(rows, vocabulary, std=4), top_k, top_p), d.some(min_tokens_to_keep=lambda: d.size(40))


def repetition_penalty(d):
    rows, vocabulary = d.size(9), d.size(d.choice(600, 20000))
    return (d.normal(rows, vocabulary, std=4), d.integers(-1, vocabulary, rows, d.size(1100)), d.choice(0.8, 1.3)), {}


def choose_tokens(d):
    rows, vocabulary = d.size(9), d.size(d.choice(600, 20000))
    scores = d.normal(rows, vocabulary, std=4)
    if d.flag():
        return (scores,), {}
    options = d.some(temperature=0.7, top_k=lambda: d.size(d.choice(70, vocabulary)), top_p=0.8137, min_p=0.0137)
    return (scores, d.uniform(1e-3, 5, rows, vocabulary)), options


def _adapter(d, *shape):
    return d.normal(*shape, std=shape[-1] ** -0.5, dtype=d.choice(d.dtype, torch.float32))


def lora_shrink(d):
    rows, k = d.choice(1, d.size(140)), d.size(1100)
    downs = [_adapter(d, d.size(20), k) for _ in range(d.number(1, 3))]
    options = d.some(part_features=lambda: 64 * d.number(3, 9), norm_weight=lambda: d.normal(k), offset=1.0)
    return (d.normal(rows, k), downs), options


def lora_expand(d):
    rows, is_gated = d.choice(1, d.size(300)), d.flag()
    widths = [d.size(140)] * 2 if is_gated else [d.size(140) for _ in range(d.number(1, 3))]
    targets = [d.number(0, len(widths) - 1) for _ in range(d.number(1, 3))]
    ups = [_adapter(d, widths[target], d.size(130)) for target in targets]
    parts = d.normal(d.number(1, 3), rows, sum(up.shape[1] for up in ups), dtype=torch.float32)
    options = {name: [d.normal_or_none(len(up)) for up in ups] for name in ("up_biases", "gains")}
    options |= {"targets": targets, "scales": [0.7] * len(ups), "biases": list(map(d.normal_or_none, widths))}
    if is_gated:
        options |= {"activation": d.choice(*GATES), "residual": d.normal_or_none(rows, widths[0])}
    if d.flag():
        options |= {"numbers": [d.number(0, 2) for _ in ups], "choices": d.integers(-1, 2, rows)}
    return (parts, ups, [d.normal(rows, width) for width in widths]), options


def _streams(d):
    streams = d.number(1, 6)
    return d.size(140), streams, streams * (streams + 2)


def mhc_gemm_rms_scale(d):
    (tokens, streams, count), k = _streams(d), d.size(600)
    alphas = (d.normal(1) if d.flag() else 0.5 for _ in range(3))
    w = d.normal(k, count, std=k**-0.5, dtype=d.choice(d.dtype, torch.float32))
    return (d.normal(tokens, k), w, streams, *alphas, d.normal(count)), {}


def mhc_sinkhorn(d):
    tokens, streams, count = _streams(d)
    return (d.normal(tokens, count), streams), {"inplace": d.flag()}


def mhc_apply_residual(d):
    (tokens, streams, count), width = _streams(d), d.size(300)
    return (d.normal(tokens, streams * width), d.normal(tokens, width), d.normal(tokens, count), streams), {}


def _quantized(d, *shape, like=None):
    """K has to fill whole words."""
    name = like.format if like and d.number(0, 3) else d.choice(*VARIANTS)
    return random_weight(name, *shape, group=d.choice(8, 32, 40, 128, None), device=DEVICE)


def _quantized_input(d):
    x = d.normal(_tokens(d), 8 * d.size(40))
    return x, x.shape[1], d.some(norm_weight=lambda: d.normal(x.shape[1]))


def dequantize(d):
    return (_quantized(d, 8 * d.size(20), 8 * d.size(40)), d.normal(1).dtype), {}


def quantized_linear(d):
    (x, k, norm), n = _quantized_input(d), 8 * d.size(20)
    return (x, _quantized(d, n, k)), norm | d.some(bias=lambda: d.normal(n), residual=lambda: d.normal(len(x), n))


def quantized_gated_linear(d):
    (x, k, norm), n = _quantized_input(d), 8 * d.size(20)
    gate = _quantized(d, n, k)
    return (x, gate, _quantized(d, n, k, like=gate)), norm | {"activation": d.choice(*GATES)}


def quantized_qkv(d):
    x, k, norm = _quantized_input(d)
    q = _quantized(d, 8 * d.size(20), k)
    return (x, q, *(_quantized(d, 8 * d.size(8), k, like=q) for _ in range(2))), norm


def quantized_moe(d):
    tokens, hidden, inner, experts, top_k = _tokens(d), 8 * d.size(18), 8 * d.size(18), d.number(1, 9), d.number(1, 3)
    name, group = d.choice(*EXPERT_VARIANTS), d.choice(32, 40, None)
    shapes = (2 * inner, hidden), (hidden, inner)
    layers = (random_weight(name, experts, *shape, group=group, device=DEVICE) for shape in shapes)
    routing = d.uniform(0, 1, tokens, top_k), d.integers(-1, experts, tokens, top_k)
    biases = {"w1_bias": lambda: d.normal(experts, 2 * inner), "w2_bias": lambda: d.normal(experts, hidden)}
    options = d.some(**biases, interleaved=True, limit=1.0, alpha=1.702, up_offset=1.0)
    return (d.normal(tokens, hidden), *layers, *routing), options
