// What the kernels of attention's backward pass share.
//
// With the weights P and the result's gradient dO, the weights' gradient is dP = dO V^T, and the scores' is
// dS = P (dP - delta), where delta is a query's sum of P dP. Then dV = P^T dO, dK = dS^T Q and dQ = dS K; the last two
// still lack the scale. P is made again from the scores.
#pragma once
#include "attention_backward_tasks.cuh"
#include "heads.cuh"
#include "wgmma.cuh"

// Of a tile of queries. One that sees no key, or lies past the end, has an infinite LSE, and so weights of 0.
struct alignas(16) PerQuery {
  float lse[QUERIES];  // in base 2
  float delta[QUERIES];
};

// A warp's 16 rows of fp32 sums, in the order in which its threads hold them: no access to it is scattered.
struct Slab {
  float4 chunks[FEATURES / 8][32];

  template <int N>
  DEVICE void write(const float (&sums)[N], int first_column = 0) {
#pragma unroll
    for (int i = 0; i < N; i += 4)
      chunks[first_column / 8 + i / 4][threadIdx.x % 32] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
  }
};

// Where dK or dV goes; both pointers are null if nobody wants it. With shares, each task leaves a part for `add_up`.
struct KeyGradient {
  Heads out;
  Slab* parts;  // [share, batch, KV head, keys / 16], for whole tiles of keys

  DEVICE void store(const float (&sums)[FEATURES / 2], float factor, const Problem& problem, const Task& task,
                    int first_key) const {
    if (parts) {
      const i64 head = (task.share * problem.batch + task.batch) * problem.kv_heads + task.kv_head;
      parts[(head * problem.key_tiles() * KEYS + first_key) / WARP_ROWS].write(sums);
    } else if (out.data) {
      u32 words[FEATURES / 4];
      round_pairs(words, sums, factor);
      out.store(words, {task.batch, task.kv_head, first_key, 0});
    }
  }
};

// The rest is for transposed scores. A warp's rows are 16 keys from `first_key` on, and its columns a step's queries.
using Scores = float[QUERIES / 2];

DEVICE void hide_unseen_keys(Scores& scores, const Problem& problem, const Task& task, int step, int first_key) {
  const int lane = threadIdx.x % 32, query = task.step(problem, step).first_query + lane % 4 * 2;
  int first_to_see[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int key = first_key + lane / 4 + 8 * row;
    first_to_see[row] = key < problem.keys ? key - problem.shift - query : QUERIES;
  }
#pragma unroll
  for (int i = 0; i < QUERIES / 2; ++i)
    if (column_of(i) < first_to_see[row_of(i)]) scores[i] = minus_infinity();
}

// The entry for the column of a thread's i-th score.
DEVICE float of_column(const float (&entries)[QUERIES], int i) {
  const float2 pair = reinterpret_cast<const float2*>(entries)[i / 4 * 4 + threadIdx.x % 4];
  return i % 2 ? pair.y : pair.x;
}

// Turns scores into weights. `scale` includes log2(e).
DEVICE void weigh(Scores& scores, float scale, const PerQuery& per_query) {
#pragma unroll
  for (int i = 0; i < QUERIES / 2; ++i) scores[i] = fast_exp2(fmaf(scores[i], scale, -of_column(per_query.lse, i)));
}
