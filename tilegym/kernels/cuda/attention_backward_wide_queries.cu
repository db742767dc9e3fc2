// dQ for a head dim of 256. Read attention_backward.cuh first; attention_backward_wide_keys.cu says why this is apart.
//
// A block takes 128 queries of one head, 64 for each warpgroup, and goes through their keys in steps of 64. It makes
// dP and the scores again, and keeps dQ in registers. Q and dO leave room in shared memory for only three more tiles.
// V and K take those in turn, and V comes first because a step is done with it first.
#include "attention_backward.cuh"
#include "ring.cuh"

constexpr int CONSUMER_WARPS = 8, PRODUCER_WARPS = 4;
constexpr int TILE = 2 * WARPGROUP_ROWS, STEP = 64, STAGES = 3;

struct Shared {
  SharedTile<TILE, FEATURES> queries, grads;
  SharedTile<STEP, FEATURES> tiles[STAGES];
  Barrier queries_arrived;
  Ring<STAGES> ring;
};
static_assert(sizeof(Shared) <= 227 * 1024, "attention_backward.py asks for this much");

struct QueryTask {
  int batch, kv_head, head, first_query, steps;
};

DEVICE int keys_seen_by(const Problem& problem, int query) { return min(problem.keys, query + problem.shift + 1); }

// KV head by KV head, so that blocks share their keys in the L2 cache, and within each the longest first.
DEVICE QueryTask task_of_block(const Problem& problem) {
  const u32 tiles = (problem.queries + TILE - 1) / TILE, group = problem.group, kv_head = blockIdx.x / group / tiles;
  QueryTask task;
  task.batch = kv_head / problem.kv_heads;
  task.kv_head = kv_head % problem.kv_heads;
  task.head = task.kv_head * group + blockIdx.x % group;
  task.first_query = (tiles - 1 - blockIdx.x / group % tiles) * TILE;
  task.steps = (keys_seen_by(problem, min(task.first_query + TILE, problem.queries) - 1) + STEP - 1) / STEP;
  return task;
}

DEVICE void load_task(Shared& shared, const QueryTask& task, const TensorMap& q, const TensorMap& k, const TensorMap& v,
                      const TensorMap& grad) {
  shared.queries_arrived.arrive_expecting(2 * sizeof(shared.queries));
  shared.queries.start_loading(q, {task.batch, task.head, task.first_query, 0}, shared.queries_arrived);
  shared.grads.start_loading(grad, {task.batch, task.head, task.first_query, 0}, shared.queries_arrived);
  Cursor<STAGES> cursor{shared.ring};
#pragma unroll 1
  for (int i = 0; i < 2 * task.steps; ++i, cursor.advance()) {
    cursor.await_emptied();
    cursor.filled().arrive_expecting(sizeof(shared.tiles[0]));
    const Corner corner{task.batch, task.kv_head, i / 2 * STEP, 0};
    shared.tiles[cursor.stage].start_loading(i % 2 ? k : v, corner, cursor.filled());
  }
}

DEVICE void consume(Shared& shared, const Problem& problem, const QueryTask& task, int warp, const PerQuery* per_query,
                    const Heads& grad_q, float scale) {
  const int lane = threadIdx.x % 32, first_query = task.first_query + warp * WARP_ROWS;
  const int first_row = warp / 4 * WARPGROUP_ROWS;
  per_query += (task.batch * grad_q.heads + task.head) * problem.query_tiles();
  float lse[2], delta[2], sums[FEATURES / 2] = {};
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int query = min(first_query + lane / 4 + 8 * row, problem.queries - 1);
    lse[row] = per_query[query / QUERIES].lse[query % QUERIES];
    delta[row] = per_query[query / QUERIES].delta[query % QUERIES];
  }
  shared.queries_arrived.wait(0);

  Cursor<STAGES> cursor{shared.ring};
#pragma unroll 1
  for (int first_key = 0; first_key < task.steps * STEP; first_key += STEP) {
    float scores[STEP / 2], grad_scores[STEP / 2];
    u32 rounded[STEP / 4];
    Cursor<STAGES> value_cursor = cursor;
    cursor.advance();
    const SharedTile<STEP, FEATURES>& keys = shared.tiles[cursor.stage];
    value_cursor.await_filled();
    start_product_with_transpose(grad_scores, shared.grads, first_row, shared.tiles[value_cursor.stage]);
    cursor.await_filled();
    start_product_with_transpose(scores, shared.queries, first_row, keys);
    await_product<1>(grad_scores);
    value_cursor.release_for_warp();
    await_product<0>(scores);
    if (first_key + STEP > keys_seen_by(problem, first_query)) {
      const int query = first_query + lane / 4, key = first_key + lane % 4 * 2;
      const int seen[2] = {keys_seen_by(problem, query) - key, keys_seen_by(problem, query + 8) - key};
#pragma unroll
      for (int i = 0; i < STEP / 2; ++i)
        if (column_of(i) >= seen[row_of(i)]) scores[i] = minus_infinity();
    }
#pragma unroll
    for (int i = 0; i < STEP / 2; ++i)
      grad_scores[i] = fast_exp2(fmaf(scores[i], scale, -lse[row_of(i)])) * (grad_scores[i] - delta[row_of(i)]);
    round_pairs(rounded, grad_scores);
    start_adding_product(sums, rounded, keys);
    await_product<0>(sums);
    cursor.release_for_warp();
  }
  u32 words[FEATURES / 4];
  round_pairs(words, sums, scale * LN_2);
  grad_q.store(words, {task.batch, task.head, first_query, 0});
}

// `scale` includes log2(e). The ints are the start of a `Problem`.
extern "C" __global__ void __launch_bounds__(32 * (CONSUMER_WARPS + PRODUCER_WARPS), 1)
attention_backward_wide_queries(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap grad,
                                const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
                                const PerQuery* per_query, Heads grad_q, float scale, int batch, int kv_heads,
                                int group, int queries, int keys, int shift) {
  extern __shared__ Shared room[];
  Shared& shared = room[0];
  const Problem problem{batch, kv_heads, group, queries, keys, shift};
  if (threadIdx.x == 0) {
    shared.queries_arrived.init(1);
    shared.ring.init(CONSUMER_WARPS);
    publish_to_copy_engine();
  }
  __syncthreads();

  const int warp = uniform(threadIdx.x / 32);
  if (warp >= CONSUMER_WARPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (warp == CONSUMER_WARPS && is_elected()) load_task(shared, task_of_block(problem), q, k, v, grad);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    consume(shared, problem, task_of_block(problem), warp, per_query, grad_q, scale);
  }
}
