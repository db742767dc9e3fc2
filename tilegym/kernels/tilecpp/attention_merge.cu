// Joins the results of a query's runs of keys. Each run weighs as much as the sum of its weights, which is exp(LSE).
#include "tiles.cuh"

KERNEL attention_merge(float* __restrict__ parts, float* __restrict__ part_lse, STRIDED(out), float* __restrict__ lse,
                       int heads, int queries, int splits) {
  constexpr int TILES = (VALUE_DIM + COLUMNS - 1) / COLUMNS;
  int row = block() / TILES, query = row % queries, head = row / queries % heads, batch = row / queries / heads;
  auto is_run = down<RUNS>(0) < splits;
  auto run = row * splits + down<RUNS>(0);
  auto column = across<COLUMNS>(block() % TILES);

  auto own = ct::load_masked(part_lse + run, is_run, filled<RUNS, 1>(NEG_INF));
  auto results = gather(aligned(parts) + (run * VALUE_DIM + column), is_run && column < VALUE_DIM);
  auto top = ct::reduce_max<0>(own);
  auto weights = power_of_2((own - ct::select(top == NEG_INF, filled<1, 1>(0), top)) * LOG2_E);
  auto total = ct::sum<0>(weights);
  auto result = ct::sum<0>(results * weights) * ct::select(total == 0.0f, filled<1, 1>(0), 1.0f / total);

  scatter(out + (batch * out_step0 + head * out_step1 + query * out_step2 + column), result, column < VALUE_DIM);
  if constexpr (HAS_LSE) ct::store_masked(lse + down<1>(row), top + ct::log(total), across<1>(block() % TILES) == 0);
}
