// Attention for a few queries over a long cache. All query heads of a KV head, with all their queries, are the rows of
// one tile, so the cache is read once for the group. If that leaves too few blocks, each takes only a run of the keys,
// and `attention_merge.cu` joins the runs' `parts`.
#include "online_softmax.cuh"

// `parts` is `[B,H,S,splits,VALUE_DIM]` if IS_SPLIT, and `lse` then has one for each run.
KERNEL attention_decode(STRIDED(q), STRIDED(k), STRIDED(v), STRIDED(out), float* __restrict__ lse, int batches, int queries,
                        int keys, int low, int high, float squeeze, float unit, float* __restrict__ parts, int splits) {
  constexpr int HEADS = KV_HEADS * GROUP;
  int tiles = ct::ceildiv(GROUP * queries, ROWS), index = block() % tiles, split = block() / tiles % splits;
  int owner = block() / tiles / splits, batch = owner / KV_HEADS, kv_head = owner % KV_HEADS;

  auto query = down<ROWS>(index) / GROUP, head = kv_head * GROUP + down<ROWS>(index) % GROUP;
  auto is_real = query < queries;
  auto feature = across<FEATURES>(0);
  auto own_at = aligned(q) + (batch * whole(q_step0) + head * whole(q_step1) + query * whole(q_step2) + feature);
  auto own = ct::load_masked(own_at, is_real && feature < HEAD_DIM, ct::zeros<Queries>());

  auto k_tiles = stack_tiles<KEYS, FEATURES>(k, batches, KV_HEADS, keys, HEAD_DIM, STEPS(k));
  auto v_tiles = stack_tiles<KEYS, VALUE_FEATURES>(v, batches, KV_HEADS, keys, VALUE_DIM, STEPS(v));
  Band band{keys, low, high};
  Scoring scoring{squeeze, unit};
  KeyTiles visited = key_tiles(band, 0, queries - 1, split, splits);
  Sums sums = attend(own, query, Head{k_tiles, v_tiles, batch, kv_head}, visited, band, scoring);

  auto row = ((batch * HEADS + head) * queries + query) * splits + split;
  auto column = across<VALUE_FEATURES>(0);
  auto is_kept = is_real && column < VALUE_DIM;
  if constexpr (IS_SPLIT) {
    ct::store_masked(aligned(parts) + (row * VALUE_DIM + column), sums.result(), is_kept);
  } else {
    auto at = batch * whole(out_step0) + head * whole(out_step1) + query * whole(out_step2) + column;
    scatter(aligned(out) + at, sums.result(), is_kept);
  }
  if constexpr (IS_SPLIT || HAS_LSE) ct::store_masked(lse + row, sums.lse(scoring), is_real);
}
