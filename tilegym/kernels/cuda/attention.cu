// Attention's forward pass, after FlashAttention-3 (Shah et al., 2024). The launcher defines FEATURES, the head dim
// rounded up to 16. Past a head's end the copy engine loads zeros, and stores nothing.
//
// One block stays on each multiprocessor and works through tasks: 128 queries of one head, with their keys and values
// in steps of 128. Its warps are specialised. Producers only start copies, and give up their registers. Two warpgroups
// of consumers take 64 queries each, and hold queries, scores, weights and results in registers.
//
// The exponentials take half as long as the products, so they must run beside them. A step starts two products: its
// own scores, and the results of the step before. It takes its softmax while the second one runs. That holds across
// tasks too, so the pipeline is filled and drained only once.
//
// With a head dim of 256 the results take most of the registers. The queries then stay in shared memory, which leaves
// room there for steps of 80 keys, and none for the results on their way out.
#include "attention_tasks.cuh"
#include "heads.cuh"
#include "ring.cuh"
#include "wgmma.cuh"

constexpr int CONSUMER_WARPS = 8, PRODUCER_WARPS = 4;
constexpr int KEY_STAGES = 2, VALUE_STAGES = IS_WIDE ? 2 : 3;  // values are used a step after their keys

using QueryTile = SharedTile<TILE, FEATURES>;
using KeyTile = SharedTile<STEP, FEATURES>;
#if IS_WIDE
using Out = Heads;
#else
using Out = TensorMap;
#endif

struct Shared {
  QueryTile queries;
  KeyTile keys[KEY_STAGES], values[VALUE_STAGES];
#if !IS_WIDE
  QueryTile results;
#endif
  Task task;  // travels with the queries
  Ring<1> query_ring;
  Ring<KEY_STAGES> key_ring;
  Ring<VALUE_STAGES> value_ring;
};
static_assert(sizeof(Shared) == (FEATURES == 64 ? 113 : 225) * 1024, "attention.py asks for this much");

template <class Tile>
DEVICE void start_tile(Tile& tile, const TensorMap& from, int batch, int head, int token, Barrier& filled) {
  filled.arrive_expecting(sizeof(Tile));
  tile.start_loading(from, {batch, head, token, 0}, filled);
}

DEVICE void produce_queries(Shared& shared, const TensorMap& q, const Problem& problem) {
  Cursor<1> cursor{shared.query_ring};
  for (u32 round = 0;; ++round, cursor.advance()) {
    const Task task = task_in_round(problem, round);
    cursor.await_emptied();
    shared.task = task;
    if (task.steps == 0) return cursor.filled().arrive();
    start_tile(shared.queries, q, task.batch, task.head, task.first_query, cursor.filled());
  }
}

// For the keys, or for the values.
template <int STAGES>
DEVICE void produce_steps(KeyTile* tiles, Ring<STAGES>& ring, const TensorMap& from, const Problem& problem) {
  Cursor<STAGES> cursor{ring};
  for (u32 round = 0;; ++round) {
    const Task task = task_in_round(problem, round);
    if (task.steps == 0) return;
    const int kv_head = task.head / problem.group;
#pragma unroll 1
    for (int step = 0; step < task.steps; ++step, cursor.advance()) {
      cursor.await_emptied();
      start_tile(tiles[cursor.stage], from, task.batch, kv_head, step * STEP, cursor.filled());
    }
  }
}

// The softmax so far of a thread's two rows, in base 2. The four threads of a row each keep a part of its total.
struct OnlineSoftmax {
  float row_max[2] = {LOWEST, LOWEST}, total[2] = {0, 0};

  // Turns scores into weights; `scale` is positive. `correction` gets the factor by which earlier weights have shrunk.
  DEVICE void weigh(float (&scores)[STEP / 2], float scale, float (&correction)[2]) {
    float top[2] = {scores[0], scores[2]};
#pragma unroll
    for (int i = 0; i < STEP / 2; ++i) top[row_of(i)] = fmaxf(top[row_of(i)], scores[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float new_max = fmaxf(row_max[row], max_across<4>(top[row]) * scale);
      correction[row] = fast_exp2(row_max[row] - new_max);
      row_max[row] = new_max;
      total[row] *= correction[row];
    }
#pragma unroll
    for (int i = 0; i < STEP / 2; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], scale, -row_max[row_of(i)]));
      total[row_of(i)] += scores[i];
    }
  }
};

// Arrays with an entry for each query. The first may be null, and so may the two that a backward pass needs.
struct Statistics {
  float *lse, *maxima, *totals;

  DEVICE void store(i64 query, float row_max, float total) const {
    if (lse) lse[query] = (row_max + __log2f(total)) * LN_2;
    if (maxima) maxima[query] = row_max * LN_2, totals[query] = total;
  }
};

// One thread of a consumer warp. Read `run` and `take_step` first.
struct Consumer {
  Shared& shared;
  const Problem& problem;
  const float scale;
  const int first_row;  // of the warp's, within a tile
  Cursor<1> query_cursor{shared.query_ring};
  Cursor<KEY_STAGES> key_cursor{shared.key_ring};
  Cursor<VALUE_STAGES> value_cursor{shared.value_ring};

  u32 queries[FEATURES / 4], weights[STEP / 4];
  float scores[STEP / 2], results[FEATURES / 2] = {}, correction[2];
  OnlineSoftmax softmax;

  DEVICE void run(const Out& out, Statistics statistics) {
    Task task = await_task();
    read_queries();
    start_scores();
    weigh_scores<0>(task, 0);
    round_pairs(weights, scores);
    while (true) {
      if (!IS_WIDE) query_cursor.release();
#pragma unroll 1
      for (int step = 1; step < task.steps; ++step) take_step(task, step);
      if (IS_WIDE) query_cursor.release();
      const Task next = await_task();
      if (next.steps == 0) break;
      const OnlineSoftmax finished = softmax;
      softmax = {};
      read_queries();
      take_step(next, 0);  // completes the results of `task`
      store(task, finished, out, statistics);
      task = next;
    }
    start_results();
    await_results();
    store(task, softmax, out, statistics);
    await_stores();
  }

  DEVICE void take_step(const Task& task, int step) {
    start_scores();
    start_results();
    weigh_scores<1>(task, step);
    await_results();
    round_pairs(weights, scores);
  }

  DEVICE Task await_task() {
    query_cursor.await_filled();
    Task task = shared.task;
    task.steps = uniform(task.steps);
    task.first_query = uniform(task.first_query);
    return task;
  }

  DEVICE void read_queries() {
    if (IS_WIDE) return;
    shared.queries.read(first_row, queries);
    pin(queries);
  }

  DEVICE void start_scores() {
    key_cursor.await_filled();
    const KeyTile& keys = shared.keys[key_cursor.stage];
    if (IS_WIDE) start_product_with_transpose(scores, shared.queries, first_row & WARPGROUP_ROWS, keys);
    else start_product_with_transpose(scores, queries, keys);
  }

  DEVICE void start_results() {
    // Late in a row its maximum seldom rises.
    if (!__all_sync(WHOLE_WARP, correction[0] == 1 && correction[1] == 1)) {
#pragma unroll
      for (int i = 0; i < FEATURES / 2; ++i) results[i] *= correction[row_of(i)];
    }
    value_cursor.await_filled();
    start_adding_product(results, weights, shared.values[value_cursor.stage]);
  }

  template <int LATER_PRODUCTS>
  DEVICE void weigh_scores(const Task& task, int step) {
    await_product<LATER_PRODUCTS>(scores);
    key_cursor.release_for_warp();
    hide_unseen_keys(task.first_query + first_row, step * STEP);
    softmax.weigh(scores, scale, correction);
    pin(scores);
  }

  DEVICE void hide_unseen_keys(int first_query, int first_key) {
    if (first_key + STEP <= problem.keys_seen_by(first_query)) return;
    const int lane = threadIdx.x % 32, query = first_query + lane / 4, key = first_key + lane % 4 * 2;
    const int seen[2] = {problem.keys_seen_by(query) - key, problem.keys_seen_by(query + 8) - key};
#pragma unroll
    for (int i = 0; i < STEP / 2; ++i)
      if (column_of(i) >= seen[row_of(i)]) scores[i] = minus_infinity();
  }

  DEVICE void await_results() {
    // This passes at once, but it is a branch. Without one, ptxas moves the next wait ahead of the softmax.
    value_cursor.await_filled();
    await_product<0>(results);
    value_cursor.release_for_warp();
  }

  // The results are left zero, for the next task.
  DEVICE void store(const Task& task, const OnlineSoftmax& sums, const Out& out, Statistics statistics) {
    const int lane = threadIdx.x % 32;
    float share[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float total = sum_across<4>(sums.total[row]);
      share[row] = total == 0 ? 0 : __fdividef(1, total);
      const int query = task.first_query + first_row + lane / 4 + 8 * row;
      const i64 head = i64{task.batch} * problem.kv_heads * problem.group + task.head;
      if (lane % 4 == 0 && query < problem.queries)
        statistics.store(head * problem.queries + query, sums.row_max[row], total);
    }
    u32 words[FEATURES / 4];
#pragma unroll
    for (int i = 0; i < FEATURES / 2; i += 2) {
      const float pair[] = {results[i] * share[row_of(i)], results[i + 1] * share[row_of(i)]};
      words[i / 2] = Element::pack(pair);
      results[i] = results[i + 1] = 0;
    }
    const Corner corner{task.batch, task.head, task.first_query + first_row, 0};
#if IS_WIDE
    out.store(words, corner);
#else
    shared.results.send(first_row, words, out, corner);
#endif
  }
};

// `scale` includes log2(e). The ints are a `Problem`.
extern "C" __global__ void __launch_bounds__(32 * (CONSUMER_WARPS + PRODUCER_WARPS), 1)
attention(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
          const __grid_constant__ Out out, Statistics statistics, float scale, int batch, int kv_heads, int group,
          int queries, int keys, int shift, int section) {
  extern __shared__ Shared room[];
  Shared& shared = room[0];
  const Problem problem{batch, kv_heads, group, queries, keys, shift, section};
  if (threadIdx.x == 0) {
    shared.query_ring.init(32 * CONSUMER_WARPS);  // each thread reads the task for itself
    shared.key_ring.init(CONSUMER_WARPS);
    shared.value_ring.init(CONSUMER_WARPS);
    publish_to_copy_engine();
  }
  __syncthreads();

  // Registers change hands by warpgroup, which is why there is a fourth producer with nothing to do.
  const int warp = uniform(threadIdx.x / 32);
  if (warp >= CONSUMER_WARPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (is_elected()) {
      if (warp == CONSUMER_WARPS) produce_queries(shared, q, problem);
      if (warp == CONSUMER_WARPS + 1) produce_steps(shared.keys, shared.key_ring, k, problem);
      if (warp == CONSUMER_WARPS + 2) produce_steps(shared.values, shared.value_ring, v, problem);
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    Consumer{shared, problem, scale, warp * WARP_ROWS}.run(out, statistics);
  }
}
