// Attention's backward pass for head dims up to 128, after FlashAttention-3 (Shah et al., 2024). The launcher defines
// FEATURES as 64, 96 or 128. Read attention_backward.cuh and attention_backward_tasks.cuh first.
//
// One block stays on each multiprocessor, and draws tasks from a counter. Two warpgroups of consumers take 64 of a
// task's keys each. They make the scores transposed, so P^T and dS^T are left operands as they lie in the registers.
// Only dQ sums over the keys of both, so dS^T also goes through shared memory, and each warpgroup makes half of dQ.
// That is five products a step, where a second kernel for dQ would make it seven. dQ is made a step late, so that
// neither warpgroup waits for the other's dS, and one multiplies while the other does its arithmetic.
//
// The price is that all tiles of keys add to the same dQ, in fp32. Consumers leave their part in shared memory, and a
// writer has the copy engine add it. The tiles take turns in the order of their keys, so every run gives the same bits,
// and the first one stores, so nothing has to be cleared. A task waits only for one with a lower number, which some
// block has drawn already: there is no deadlock, however few blocks run at once.
#include "attention_backward.cuh"
#include "ring.cuh"

constexpr int CONSUMER_WARPS = 8, PRODUCER_WARPS = 4;
constexpr int STAGES = 2;
constexpr int WRITERS = 2;  // each has a buffer. Waiting for a turn, adding and passing it on take longer than a step

// The warpgroups halve dQ by queries if a step has 128, and else by features. An operand has to start a panel, so each
// half of the features gets its own. The second piece follows the first as its next panel would.
constexpr int PIECES = 2 * WARPGROUP_ROWS / QUERIES, PIECE_COLUMNS = FEATURES / PIECES;
using KeyTile = SharedTile<KEYS, PIECE_COLUMNS>[PIECES];
using QueryTile = SharedTile<QUERIES, FEATURES>;
using QuerySums = Slab[QUERIES / WARP_ROWS];

struct Shared {
  KeyTile keys, values;
  QueryTile queries[STAGES], grads[STAGES];
  SharedTile<KEYS, QUERIES> grad_scores[STAGES];
  QuerySums grad_queries[WRITERS];
  PerQuery per_query[STAGES];
  Task task;  // travels with the keys and values
  Ring<1> task_ring;
  Ring<STAGES> step_ring;
  Ring<WRITERS> writer_ring;
  Ring<STAGES> score_ring;
};
static_assert(sizeof(Shared) <= 227 * 1024, "attention_backward.py asks for this much");

struct Inputs {
  const TensorMap &q, &k, &v, &grad;
  const PerQuery* per_query;
};

DEVICE void load_tasks(Shared& shared, const Problem& problem, const Inputs& from, u32* tasks_drawn) {
  Cursor<1> task_cursor{shared.task_ring};
  Cursor<STAGES> cursor{shared.step_ring};
  for (;; task_cursor.advance()) {
    const Task task = task_numbered(problem, atomicAdd(tasks_drawn, 1));
    task_cursor.await_emptied();
    shared.task = task;
    if (task.steps < 0) return task_cursor.filled().arrive();
    task_cursor.filled().arrive_expecting(2 * sizeof(KeyTile));
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      const Corner corner{task.batch, task.kv_head, task.key_tile * KEYS, piece * PIECE_COLUMNS};
      shared.keys[piece].start_loading(from.k, corner, task_cursor.filled());
      shared.values[piece].start_loading(from.v, corner, task_cursor.filled());
    }
#pragma unroll 1
    for (int index = 0; index < task.steps; ++index, cursor.advance()) {
      const Step step = task.step(problem, index);
      const Corner corner{task.batch, step.head, step.first_query, 0};
      cursor.await_emptied();
      cursor.filled().arrive_expecting(2 * sizeof(QueryTile) + sizeof(PerQuery));
      shared.queries[cursor.stage].start_loading(from.q, corner, cursor.filled());
      shared.grads[cursor.stage].start_loading(from.grad, corner, cursor.filled());
      start_load(&shared.per_query[cursor.stage], from.per_query + step.tile, sizeof(PerQuery), cursor.filled());
    }
  }
}

// The writers take the steps in turn, across tasks too.
DEVICE void write_grad_queries(Shared& shared, const Problem& problem, int writer, QuerySums* sums, Turn* turns) {
  Cursor<1> task_cursor{shared.task_ring};
  u32 lap = 0;
  for (int index = writer;;) {
    task_cursor.await_filled();
    const Task task = shared.task;
    if (task.steps < 0) return;
    task_cursor.release();
#pragma unroll 1
    for (; index < task.steps; index += WRITERS, lap ^= 1) {
      const u32 tile = task.step(problem, index).tile;
      turns[tile].await(task.key_tile);
      shared.writer_ring.filled[writer].wait(lap);
      if (task.key_tile == 0) start_store(sums[tile], shared.grad_queries[writer], sizeof(QuerySums));
      else start_adding(sums[tile], shared.grad_queries[writer], sizeof(QuerySums));
      await_stores();
      shared.writer_ring.emptied[writer].arrive();
      turns[tile].pass_to(task.key_tile + 1);
    }
    index -= task.steps;
  }
}

// One thread of a consumer warp. Read `run` and `take_step` first.
struct Consumer {
  using GradQueries = float[PIECE_COLUMNS / 2];
  using Rounded = u32[QUERIES / 4];

  Shared& shared;
  const Problem& problem;
  const float scale;
  const int warp, warpgroup = warp / 4;
  Cursor<1> task_cursor{shared.task_ring};
  Cursor<STAGES> cursor{shared.step_ring};
  Cursor<STAGES> sharing_cursor{shared.score_ring}, reading_cursor{shared.score_ring};
  Cursor<WRITERS> writer_cursor{shared.writer_ring};

  float grad_keys[FEATURES / 2], grad_values[FEATURES / 2];

  DEVICE void run(const KeyGradient& grad_k, const KeyGradient& grad_v) {
    while (true) {
      task_cursor.await_filled();
      const int steps = uniform(shared.task.steps), clear_steps = uniform(shared.task.clear_steps);
      if (steps < 0) return;
#pragma unroll
      for (int i = 0; i < FEATURES / 2; ++i) grad_keys[i] = grad_values[i] = 0;
#pragma unroll 1
      for (int step = 0; step < steps; ++step) take_step(step, step >= clear_steps);
      if (steps > 0) {
        GradQueries grad_queries;
        start_grad_queries(grad_queries);
        hand_to_writer<0>(grad_queries);
      }
      const Task task = shared.task;
      task_cursor.release();
      grad_k.store(grad_keys, scale * LN_2, problem, task, first_key(task));
      grad_v.store(grad_values, 1, problem, task, first_key(task));
    }
  }

  DEVICE void take_step(int step, bool is_masked) {
    const QueryTile &queries = shared.queries[cursor.stage], &grads = shared.grads[cursor.stage];
    const PerQuery& per_query = shared.per_query[cursor.stage];
    Scores weights, grad_scores;
    Rounded rounded_weights, rounded_grad_scores;

    cursor.await_filled();
    start_scores(weights, shared.keys, queries);
    start_scores(grad_scores, shared.values, grads);  // dP, so far
    await_product<1>(weights);
    if (is_masked) hide_unseen_keys(weights, problem, shared.task, step, first_key(shared.task));
    weigh(weights, scale, per_query);
    pin(weights);
    cursor.await_filled();  // only as a branch, or ptxas moves the next wait ahead of the exponentials
    await_product<0>(grad_scores);
#pragma unroll
    for (int i = 0; i < QUERIES / 2; ++i)
      grad_scores[i] = weights[i] * (grad_scores[i] - of_column(per_query.delta, i));
    round_pairs(rounded_grad_scores, grad_scores);
    round_pairs(rounded_weights, weights);

    start_adding_product(grad_values, rounded_weights, grads);
    if (step > 0) {
      GradQueries grad_queries;  // of the step before
      start_grad_queries(grad_queries);
      start_adding_product(grad_keys, rounded_grad_scores, queries);
      share(rounded_grad_scores);
      hand_to_writer<1>(grad_queries);
      await_product<0>(grad_keys);
    } else {
      start_adding_product(grad_keys, rounded_grad_scores, queries);
      share(rounded_grad_scores);
      await_product<0>(grad_keys);
    }
    pin(grad_values);
    cursor.release_for_warp();
  }

  DEVICE int first_key(const Task& task) const { return task.key_tile * KEYS + warp * WARP_ROWS; }

  // `sums = left @ right.T`, for the warpgroup's rows of `left`.
  DEVICE void start_scores(Scores& sums, const KeyTile& left, const QueryTile& right) const {
    constexpr int PER_PIECE = PIECE_COLUMNS / DEPTH;
    open_product();
#pragma unroll
    for (int i = 0; i < FEATURES / DEPTH; ++i)
      wgmma<false>(sums, left[0].descriptor(i / PER_PIECE, warpgroup * WARPGROUP_ROWS, i % PER_PIECE * 2),
                   right.descriptor(i / 4, 0, i % 4 * 2), i > 0);
    close_product();
  }

  DEVICE void share(const Rounded& grad_scores) {
    sharing_cursor.await_emptied();
    shared.grad_scores[sharing_cursor.stage].write(warp * WARP_ROWS, grad_scores);
    publish_to_copy_engine();  // and to the tensor cores
    sharing_cursor.fill_for_warp();
  }

  DEVICE void start_grad_queries(GradQueries& sums) {
    const SharedTile<KEYS, QUERIES>& left = shared.grad_scores[reading_cursor.stage];
    const int piece = PIECES == 2 ? warpgroup : 0, panel = PIECES == 2 ? 0 : warpgroup;
    reading_cursor.await_filled();
    open_product();
#pragma unroll
    for (int key = 0; key < KEYS; key += DEPTH)
      wgmma<true, true>(sums, left.descriptor(panel, key, 0), shared.keys[0].descriptor(piece, key, 0), key > 0);
    close_product();
  }

  template <int LATER_PRODUCTS>
  DEVICE void hand_to_writer(GradQueries& sums) {
    constexpr int SLABS = QUERIES / WARP_ROWS;
    await_product<LATER_PRODUCTS>(sums);
    reading_cursor.release_for_warp();
    writer_cursor.await_emptied();
    shared.grad_queries[writer_cursor.stage][warp % SLABS].write(sums, warp / SLABS * PIECE_COLUMNS);
    publish_to_copy_engine();
    writer_cursor.fill_for_warp();
  }
};

// `prepare` has filled `per_query`, and cleared the counters: first that of the tasks drawn, and then a `Turn` for each
// tile of queries. `scale` includes log2(e). The ints are a `Problem`.
extern "C" __global__ void __launch_bounds__(32 * (CONSUMER_WARPS + PRODUCER_WARPS), 1)
attention_backward(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap grad,
                   const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v, const PerQuery* per_query,
                   KeyGradient grad_k, KeyGradient grad_v, QuerySums* grad_q, u32* counters, float scale, int batch,
                   int kv_heads, int group, int queries, int keys, int shift, int shares, int band) {
  extern __shared__ Shared room[];
  Shared& shared = room[0];
  const Problem problem{batch, kv_heads, group, queries, keys, shift, shares, band};
  if (threadIdx.x == 0) {
    shared.task_ring.init(32 * CONSUMER_WARPS + WRITERS);  // each thread reads the task for itself
    shared.step_ring.init(CONSUMER_WARPS);
    shared.score_ring.init(CONSUMER_WARPS, CONSUMER_WARPS);
    shared.writer_ring.init(1, CONSUMER_WARPS);
    publish_to_copy_engine();
  }
  __syncthreads();

  const int warp = uniform(threadIdx.x / 32), producer = warp - CONSUMER_WARPS;
  if (producer >= 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (is_elected()) {
      if (producer < WRITERS) write_grad_queries(shared, problem, producer, grad_q, (Turn*)counters + 1);
      if (producer == WRITERS) load_tasks(shared, problem, {q, k, v, grad, per_query}, counters);
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    Consumer{shared, problem, scale, warp}.run(grad_k, grad_v);
  }
}
