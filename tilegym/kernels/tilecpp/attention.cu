// FlashAttention. A block owns a tile of one head's queries and streams keys and values past it.
// The heads that share a KV head are neighbours in the grid, and the last queries, which take longest, go first.
#include "tiles.cuh"

// Query i sees the keys up to i + shift. `unit` turns a product into a power of 2, and is positive.
KERNEL attention(STRIDED(q), STRIDED(k), STRIDED(v), STRIDED(out), float* __restrict__ lse, int batches, int queries,
                 int keys, int shift, float unit) {
  constexpr int HEADS = KV_HEADS * GROUP;
  int tiles = ct::ceildiv(queries, ROWS), slot = block() / GROUP, owner = slot / tiles;
  int index = tiles - 1 - slot % tiles, batch = owner / KV_HEADS, kv_head = owner % KV_HEADS;
  int head = kv_head * GROUP + block() % GROUP;

  auto q_tiles = stack_tiles<ROWS, FEATURES>(q, batches, HEADS, queries, HEAD_DIM, STEPS(q));
  auto k_tiles = stack_tiles<KEYS, FEATURES>(k, batches, KV_HEADS, keys, HEAD_DIM, STEPS(k));
  auto v_tiles = stack_tiles<KEYS, VALUE_FEATURES>(v, batches, KV_HEADS, keys, VALUE_DIM, STEPS(v));
  auto out_tiles = stack_tiles<ROWS, VALUE_FEATURES>(out, batches, HEADS, queries, VALUE_DIM, STEPS(out));
  auto own = ct::reshape(q_tiles.load_masked(batch, head, index, 0), ct::shape<ROWS, FEATURES>{});

  auto query = down<ROWS>(index);
  auto last_key = ct::min(query + shift, keys - 1);
  int seen_by_all = ct::max(0, ct::min(keys, index * ROWS + 1 + shift));
  int seen_by_any = ct::max(0, ct::min(keys, ct::min((index + 1) * ROWS, queries) + shift));

  auto row_max = filled<ROWS, 1>(NEG_INF), total = filled<ROWS, 1>(0);
  auto weighted = filled<ROWS, VALUE_FEATURES>(0);
  for (int step : ct::irange(0, ct::ceildiv(seen_by_any, KEYS))) {
    auto key_tile = load_from_stack<KEYS, FEATURES>(k_tiles, batch, kv_head, step, 0);
    auto scores = ct::mma(own, ct::transpose(key_tile), filled<ROWS, KEYS>(0));
    if (step >= seen_by_all / KEYS) {
      scores = ct::select(across<KEYS>(step) <= last_key, scores, filled<ROWS, KEYS>(NEG_INF));
    }
    auto new_max = ct::max(row_max, ct::reduce_max<1>(scores));
    auto base = ct::select(new_max == NEG_INF, filled<ROWS, 1>(0), new_max);
    auto weights = power_of_2(scores * unit - base * unit);
    auto decay = power_of_2((row_max - base) * unit);
    auto values = load_from_stack<KEYS, VALUE_FEATURES>(v_tiles, batch, kv_head, step, 0);
    total = total * decay + ct::sum<1>(weights);
    weighted = ct::mma(ct::element_cast<Element>(weights), values, weighted * decay);
    row_max = new_max;
  }
  auto result = ct::element_cast<Element>(weighted * ct::select(total == 0.0f, filled<ROWS, 1>(0), 1.0f / total));
  out_tiles.store_masked(ct::reshape(result, ct::shape<1, 1, ROWS, VALUE_FEATURES>{}), batch, head, index, 0);
  if constexpr (HAS_LSE) {
    auto at = lse + (batch * HEADS + head) * queries + query;
    ct::store_masked(at, row_max * (unit / LOG2_E) + ct::log(total), query < queries);
  }
}
