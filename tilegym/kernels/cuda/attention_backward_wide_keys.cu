// dK and dV for a head dim of 256. Read attention_backward.cuh and attention_backward_tasks.cuh first.
//
// At this width a block's registers hold the gradients of only 64 keys. Adding to dQ for so few would double the
// traffic for each product, and shared memory has no room to stage it, so dQ has a kernel of its own.
//
// The warpgroups split the products, and not the keys. One holds K, and makes P^T and dV. The other holds V,
// gets P^T through shared memory, and makes dS^T and dK. Each does its arithmetic while the other multiplies.
// A task is a cluster of two blocks: one loads Q for both, and the other dO.
#define CLUSTER 2
#include "attention_backward.cuh"
#include "cluster.cuh"
#include "ring.cuh"

constexpr int CONSUMER_WARPS = 8, PRODUCER_WARPS = 4;
constexpr int STAGES = 3;
constexpr int HELD_COLUMNS = FEATURES - PANEL_COLUMNS;  // of K or V: the registers have no room for the last panel

using Tile = SharedTile<WARPGROUP_ROWS, FEATURES>;
using HeldTile = SharedTile<WARPGROUP_ROWS, HELD_COLUMNS>;
static_assert(QUERIES == WARPGROUP_ROWS && KEYS == CLUSTER * WARPGROUP_ROWS);

struct Shared {
  union {
    HeldTile held[2];       // K and V on their way to the registers, in place of the first stage
    Tile tiles[STAGES][2];  // Q and dO
  };
  SharedTile<WARPGROUP_ROWS, PANEL_COLUMNS> last_panels[2];
  float4 weights[QUERIES / 8][128];
  PerQuery per_query[STAGES];
  Task task;
  Ring<STAGES> ring;
  Ring<1> weight_ring;
};
static_assert(sizeof(Shared) <= 227 * 1024, "attention_backward.py asks for this much");

DEVICE int first_key_of_block(const Task& task) { return task.key_tile * KEYS + cluster_rank() * WARPGROUP_ROWS; }

DEVICE void load_task(Shared& shared, const Problem& problem, const TensorMap& k, const TensorMap& v,
                      const TensorMap& q_or_grad, const PerQuery* per_query) {
  const Task task = shared.task;
  Cursor<STAGES> cursor{shared.ring};
  cursor.filled().arrive_expecting(2 * sizeof(Tile));
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int key = first_key_of_block(task);
    shared.held[i].start_loading(i ? v : k, {task.batch, task.kv_head, key, 0}, cursor.filled());
    shared.last_panels[i].start_loading(i ? v : k, {task.batch, task.kv_head, key, HELD_COLUMNS}, cursor.filled());
  }
  cursor.advance();
#pragma unroll 1
  for (int index = 0; index < task.steps; ++index, cursor.advance()) {
    const Step step = task.step(problem, index);
    cursor.await_emptied();
    cursor.filled().arrive_expecting(2 * sizeof(Tile) + sizeof(PerQuery));
#pragma unroll
    for (int panel = 0; panel < Tile::PANELS; ++panel)
      start_multicast<CLUSTER>(shared.tiles[cursor.stage][cluster_rank()].chunks[panel], q_or_grad,
                               {task.batch, step.head, step.first_query, panel * PANEL_COLUMNS}, cursor.filled());
    start_load(&shared.per_query[cursor.stage], per_query + step.tile, sizeof(PerQuery), cursor.filled());
  }
}

// One thread of warpgroup 0, which makes dV, or of warpgroup 1, which makes dK.
template <int WARPGROUP>
struct Consumer {
  Shared& shared;
  const Problem& problem;
  const float scale;
  Cursor<STAGES> cursor{shared.ring};
  Cursor<1> weight_cursor{shared.weight_ring};

  u32 held[HELD_COLUMNS / 4];

  DEVICE void run(const KeyGradient& out) {
    float sums[FEATURES / 2] = {};
    cursor.await_filled();
    shared.held[WARPGROUP].read(first_row(), held);
    pin(held);
    release();
    const int steps = uniform(shared.task.steps);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      Scores scores;
      u32 rounded[QUERIES / 4];
      cursor.await_filled();
      start_first_product(scores, shared.tiles[cursor.stage][WARPGROUP]);
      if (WARPGROUP == 0) make_weights(scores, step);
      else make_grad_scores(scores);
      round_pairs(rounded, scores);
      start_adding_product(sums, rounded, shared.tiles[cursor.stage][1 - WARPGROUP]);
      await_product<0>(sums);
      release();
    }
    out.store(sums, WARPGROUP ? scale * LN_2 : 1, problem, shared.task, first_key());
  }

  // K Q^T, or V dO^T - delta.
  DEVICE void start_first_product(Scores& sums, const Tile& right) {
    if constexpr (WARPGROUP == 1) {  // to subtract it afterwards would take more registers
#pragma unroll
      for (int i = 0; i < QUERIES / 2; ++i) sums[i] = -of_column(shared.per_query[cursor.stage].delta, i);
      pin(sums);
    }
    open_product();
#pragma unroll
    for (int i = 0; i < FEATURES / DEPTH; ++i) {
      const u64 terms = right.descriptor(i / 4, 0, i % 4 * 2);
      if (i < HELD_COLUMNS / DEPTH) wgmma<false>(sums, held + 4 * i, terms, i > 0 || WARPGROUP == 1);
      else wgmma<false>(sums, shared.last_panels[WARPGROUP].descriptor(0, 0, i % 4 * 2), terms, true);
    }
    close_product();
  }

  DEVICE void make_weights(Scores& scores, int step) {
    await_product<0>(scores);
    if (step >= shared.task.clear_steps) hide_unseen_keys(scores, problem, shared.task, step, first_key());
    weigh(scores, scale, shared.per_query[cursor.stage]);
    weight_cursor.await_emptied();
#pragma unroll
    for (int i = 0; i < QUERIES / 2; i += 4) own_weights(i) = {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]};
    weight_cursor.fill_for_warp();
  }

  DEVICE void make_grad_scores(Scores& grads) {
    weight_cursor.await_filled();
    await_product<0>(grads);
#pragma unroll
    for (int i = 0; i < QUERIES / 2; i += 4) {
      const float4 weights = own_weights(i);
      grads[i] *= weights.x, grads[i + 1] *= weights.y, grads[i + 2] *= weights.z, grads[i + 3] *= weights.w;
    }
    weight_cursor.release_for_warp();
  }

  // Of the warp. Working them out anew spares registers.
  DEVICE int first_row() const { return threadIdx.x % 128 / 32 * WARP_ROWS; }
  DEVICE int first_key() const { return first_key_of_block(shared.task) + first_row(); }

  DEVICE float4& own_weights(int i) { return shared.weights[i / 4][threadIdx.x % 128]; }

  // Both blocks write to the stage.
  DEVICE void release() {
    __syncwarp();
    if (threadIdx.x % 32 < CLUSTER) shared.ring.emptied[cursor.stage].arrive_in_block(threadIdx.x % 32);
    cursor.advance();
  }
};

// `scale` includes log2(e). The ints are a `Problem`.
extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(32 * (CONSUMER_WARPS + PRODUCER_WARPS), 1)
attention_backward_wide_keys(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap grad,
                             const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
                             const PerQuery* per_query, KeyGradient grad_k, KeyGradient grad_v, float scale, int batch,
                             int kv_heads, int group, int queries, int keys, int shift, int shares, int band) {
  extern __shared__ Shared room[];
  Shared& shared = room[0];
  const Problem problem{batch, kv_heads, group, queries, keys, shift, shares, band};
  if (threadIdx.x == 0) {
    shared.task = task_numbered(problem, cluster_index());
    shared.ring.init(CLUSTER * CONSUMER_WARPS);
    shared.weight_ring.init(CONSUMER_WARPS / 2, CONSUMER_WARPS / 2);
    publish_to_copy_engine();
  }
  cluster_arrive();
  cluster_wait();

  const int warp = uniform(threadIdx.x / 32);
  if (warp >= CONSUMER_WARPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (warp == CONSUMER_WARPS && is_elected()) load_task(shared, problem, k, v, cluster_rank() ? grad : q, per_query);
    __syncwarp();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    if (warp < CONSUMER_WARPS / 2) Consumer<0>{shared, problem, scale}.run(grad_v);
    else Consumer<1>{shared, problem, scale}.run(grad_k);
  }
  cluster_arrive_relaxed();  // a block's barriers must outlast the other's arrivals
  cluster_wait();
}
