// FlashAttention. A block owns a tile of one head's queries and streams keys and values past it.
// The heads that share a KV head are neighbours in the grid, and the last queries, which take longest, go first.
#include "online_softmax.cuh"

KERNEL attention(STRIDED(q), STRIDED(k), STRIDED(v), STRIDED(out), float* __restrict__ lse, int batches, int queries,
                 int keys, int low, int high, float squeeze, float unit) {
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
  Band band{keys, low, high};
  Scoring scoring{squeeze, unit};
  KeyTiles visited = key_tiles(band, index * ROWS, ct::min((index + 1) * ROWS, queries) - 1, 0, 1);
  Sums sums = attend(own, query, Head{k_tiles, v_tiles, batch, kv_head}, visited, band, scoring);

  auto result = ct::element_cast<Element>(sums.result());
  out_tiles.store_masked(ct::reshape(result, ct::shape<1, 1, ROWS, VALUE_FEATURES>{}), batch, head, index, 0);
  if constexpr (HAS_LSE) ct::store_masked(lse + (batch * HEADS + head) * queries + query, sums.lse(scoring), query < queries);
}
