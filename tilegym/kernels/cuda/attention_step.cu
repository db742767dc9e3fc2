// A decoding step's attention for a few short sequences, where all the time goes to waiting.
//
// A cluster of 8 blocks takes 8 query heads of one KV head, and each of its 32 warps 16 tokens at a time. A warp loads
// its first keys and values, straight into the tensor cores' layout, while the projections still run. Then it sends its
// result for head i to block i, which merges them, so no second launch is needed.
//
// A sequence has up to MOST_NEW new tokens, each with clusters of its own. Those cannot wait for each other's writes to
// the cache, so each prepares the keys and values of the new tokens before its own once more.
#define CLUSTER 8
#include "activation.cuh"
#include "chain.cuh"
#include "cluster.cuh"
#include "pairs.cuh"
#include "runs.cuh"

constexpr int WARPS = 4, PARTS = CLUSTER * WARPS, TILE = 16;
constexpr int SPANS = DIM / 32;  // four lanes share 32 features of a token or head, a run each
constexpr int NEW_KEY = CLUSTER, NEW_VALUE = NEW_KEY + MOST_NEW;  // the rows of `fresh` after the queries
constexpr int FRESH_ROWS = NEW_VALUE + MOST_NEW;

struct Heads {
  Bits* values;
  i64 batch_stride, head_stride, slot_stride;  // in a paged cache, the first is from page to page

  DEVICE Bits* at(int batch, int head, int slot = 0) const {
    return values + batch * batch_stride + head * head_stride + slot * slot_stride;
  }
};

struct Pages {
  const int* table;
  i64 stride, count;
};

struct Inputs {
  Heads q, k, v, gate, cos, sin;
  const Bits *q_gains, *k_gains, *sinks;
};

// Within a matrix of 8x8, of which four neighbouring lanes hold a row.
DEVICE u32 transposed(u32 pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Over the lanes that hold the same columns of such a matrix.
template <class Join>
DEVICE float down_columns(float x, Join join) {
#pragma unroll
  for (int distance = 4; distance < 32; distance *= 2) x = join(x, __shfl_xor_sync(WHOLE_WARP, x, distance));
  return x;
}

// The new token's queries, and the new keys and values. LANES threads take a head, and a run of it each.
struct NewToken {
  static constexpr int LANES = DIM / 8, AT_ONCE = WARPS * 32 / LANES, PASSES = (FRESH_ROWS + AT_ONCE - 1) / AT_ONCE;
  const int first_row = threadIdx.x / LANES, feature = threadIdx.x % LANES * 8;
  Run q_gains, k_gains;

  DEVICE NewToken(const Inputs& in) {
    if (NORMED) q_gains = Run::at(in.q_gains + feature), k_gains = Run::at(in.k_gains + feature);
  }

  // A table has its halves repeated, so by pairs a run needs only four angles.
  DEVICE Run angles(const Bits* table) const {
    if (feature >= ROTARY) return {};
    if (!INTERLEAVED) return Run::at(table + feature);
    const uint2 four = *reinterpret_cast<const uint2*>(table + feature / 2);
    return {__byte_perm(four.x, 0, 0x1010), __byte_perm(four.x, 0, 0x3232), __byte_perm(four.y, 0, 0x1010),
            __byte_perm(four.y, 0, 0x3232)};
  }

  template <class Keep>
  DEVICE void prepare(const Inputs& in, int batch, int earlier, int kv_head, int first_head, int heads, float eps,
                      float offset, Keep keep) const {
    Run runs[PASSES], cosines[PASSES], sines[PASSES];
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const int row = pass * AT_ONCE + first_row, token = batch - (row < NEW_KEY ? 0 : min(row % MOST_NEW, earlier));
      const Bits* from =
          row < NEW_KEY ? in.q.at(token, first_head + row) : (row < NEW_VALUE ? in.k : in.v).at(token, kv_head);
      runs[pass] = row < heads || (row >= NEW_KEY && row < FRESH_ROWS) ? Run::at(from + feature) : Run{};
      if (pass * AT_ONCE < NEW_VALUE) cosines[pass] = angles(in.cos.at(token, 0)), sines[pass] = angles(in.sin.at(token, 0));
    }
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const int row = pass * AT_ONCE + first_row;
      if (pass * AT_ONCE >= NEW_VALUE) {  // values alone
        if (row < FRESH_ROWS) keep(row, feature, runs[pass]);
        continue;
      }
      WideRun x = runs[pass], cos = cosines[pass], sin = sines[pass], turned;
      if (NORMED) {
        const float squares = x.apply_gains(row >= NEW_KEY ? k_gains : q_gains, offset);
        x = x.times(rsqrtf(sum_across<LANES>(squares) / DIM + eps));
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const bool is_first = INTERLEAVED ? i % 2 == 0 : feature < ROTARY / 2;
        const int other_lane = lane() + (is_first ? ROTARY / 16 : -ROTARY / 16);
        const float partner = INTERLEAVED ? x.values[i ^ 1] : __shfl_sync(WHOLE_WARP, x.values[i], other_lane);
        const float rotated = x.values[i] * cos.values[i] + (is_first ? -partner : partner) * sin.values[i];
        turned.values[i] = feature < ROTARY ? rotated : x.values[i];
      }
      if (row < FRESH_ROWS) keep(row, feature, row >= NEW_VALUE ? runs[pass] : turned.narrowed());
    }
  }
};

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(WARPS * 32)
    attention_of_step(const __grid_constant__ Inputs in, Heads k_cache, Heads v_cache, Pages pages,
                      const int* positions, Bits* out, float eps, float offset, float scale, float softcap, int window,
                      int slots, int query_length) {
  __shared__ __align__(16) Bits fresh[FRESH_ROWS][DIM + 32];  // padded, so that two rows share no bank
  __shared__ __align__(16) float part_results[PARTS][DIM];
  __shared__ float2 part_sums[PARTS];  // the largest score, and the weights' total
  cluster_arrive_relaxed();            // a block's shared memory exists only once it has started
  let_next_kernel_start();

  constexpr int CLUSTERS = (GROUP + CLUSTER - 1) / CLUSTER;  // for each KV head
  const int batch = cluster_index() / CLUSTERS / KV_HEADS, kv_head = cluster_index() / CLUSTERS % KV_HEADS;
  const int skipped = cluster_index() % CLUSTERS * CLUSTER;
  const int first_head = kv_head * GROUP + skipped, heads = min(GROUP - skipped, CLUSTER);
  const int part = warp() * CLUSTER + cluster_rank(), row = lane() / 4, feature = lane() % 4 * 8;

  // Tokens are counted back from the new one, which is 0.
  const int position = positions[batch], past = max(min(position, window - 1), 0);
  const int earlier = MOST_NEW == 1 ? 0 : min(batch % query_length, past);  // new tokens that it sees, but itself
  const int new_slot = (position % slots + slots) % slots;
  const auto place_of = [&](int back) {
    const int slot = new_slot - back + (back > new_slot ? slots : 0);
    return make_int2(min(max(pages.table[batch * pages.stride + slot / PAGE], 0), int(pages.count) - 1), slot % PAGE);
  };
  Run keys[2][SPANS], values[2][SPANS];
  const auto load_tile = [&](int first) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int back = first + half * 8 + row;
      const int2 place = place_of(min(back, past));
      const bool is_stored = back > earlier && back <= past;
#pragma unroll
      for (int span = 0; span < SPANS; ++span) {
        keys[half][span] = is_stored ? Run::at(k_cache.at(place.x, kv_head, place.y) + span * 32 + feature) : Run{};
        values[half][span] = is_stored ? Run::at(v_cache.at(place.x, kv_head, place.y) + span * 32 + feature) : Run{};
      }
    }
  };
  const NewToken token(in);
  const int2 new_place = place_of(0);
  const int own_head = first_head + min(cluster_rank(), heads - 1);
  const float sink = in.sinks ? widen(in.sinks[own_head]) * LOG2_E : minus_infinity();
  load_tile(part * TILE);
  // Its later tiles only go as far as the L2 cache.
  for (int back = (PARTS + part) * TILE + lane() / 2; back <= past; back += PARTS * TILE) {
    const int2 place = place_of(back);
    const Bits* later = (lane() % 2 ? v_cache : k_cache).at(place.x, kv_head, place.y);
#pragma unroll
    for (int line = 0; line < DIM; line += 64) asm volatile("prefetch.global.L2 [%0];" ::"l"(later + line));
  }

  await_inputs();
  token.prepare(in, batch, earlier, kv_head, first_head, heads, eps, offset, [&](int row, int feature, Run run) {
    run.store(fresh[row] + feature);
    if ((row == NEW_KEY || row == NEW_VALUE) && skipped == 0 && cluster_rank() == CLUSTER - 1)
      run.store((row == NEW_KEY ? k_cache : v_cache).at(new_place.x, kv_head, new_place.y) + feature);
  });
  // In the end a thread has these places of `part_results`, whose order is that in which the products leave them.
  constexpr int OWN = (DIM + WARPS * 32 - 1) / (WARPS * 32);
  const int own_feature = threadIdx.x % DIM / 32 * 32 + lane() / 8 * 8 + lane() % 4 * 2 + lane() / 4 % 2;
  Bits gates[OWN];
#pragma unroll
  for (int i = 0; i < OWN; ++i) gates[i] = GATED ? in.gate.at(batch, own_head)[i * WARPS * 32 + own_feature] : 0;
  __syncthreads();
  if (part == 0 && row <= earlier) {
#pragma unroll
    for (int span = 0; span < SPANS; ++span) {
      keys[0][span] = Run::at(fresh[NEW_KEY + row] + span * 32 + feature);
      values[0][span] = Run::at(fresh[NEW_VALUE + row] + span * 32 + feature);
    }
  }

  // Tokens take the products' long side, so a lane has the scores and sums of two heads: `2 * (lane % 4)` and the next.
  float peaks[2] = {LOWEST, LOWEST}, totals[2] = {}, sums[SPANS][2][4] = {};
  for (int first = part * TILE; first <= past;) {
    float products[2][4] = {}, weights[4];
#pragma unroll
    for (int span = 0; span < SPANS; ++span) {
      const Run query = Run::at(fresh[row] + span * 32 + feature);
#pragma unroll
      for (int i = 0; i < 2; ++i)
        mma(products[i], keys[0][span].words + 2 * i, keys[1][span].words + 2 * i, query.words + 2 * i);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float score = (products[0][i] + products[1][i]) * scale;
      if (CAPPED) score = softcap * tanhf(__fdividef(score, softcap));
      weights[i] = first + i / 2 * 8 + row <= past ? score * LOG2_E : minus_infinity();
    }
    float decays[2];
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      const float highest = fmaxf(weights[head], weights[head + 2]);
      const float peak = fmaxf(peaks[head], down_columns(highest, [](float a, float b) { return fmaxf(a, b); }));
      decays[head] = fast_exp2(peaks[head] - peak), peaks[head] = peak;
      weights[head] = fast_exp2(weights[head] - peak), weights[head + 2] = fast_exp2(weights[head + 2] - peak);
      totals[head] = totals[head] * decays[head] + weights[head] + weights[head + 2];
    }
    const u32 by_head[2] = {transposed(Element::pack(weights)), transposed(Element::pack(weights + 2))};
#pragma unroll
    for (int span = 0; span < SPANS; ++span) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto word = [&](int half, int index) { return transposed(values[half][span].words[2 * i + index]); };
        const u32 upper[2] = {word(0, 0), word(1, 0)}, lower[2] = {word(0, 1), word(1, 1)};
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[span][i][j] *= decays[j % 2];
        mma(sums[span][i], upper, lower, by_head);
      }
    }
    if ((first += PARTS * TILE) <= past) load_tile(first);
  }

  const int parts = min(past / TILE + 1, PARTS);
  cluster_wait();
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int head = lane() % 4 * 2 + i;
    const float total = down_columns(totals[i], [](float a, float b) { return a + b; });
    if (part >= parts || head >= heads) continue;
    if (row == 0) *in_block(head, part_sums + part) = {peaks[i], total};
    float4* to = in_block(head, reinterpret_cast<float4*>(part_results[part])) + row;
#pragma unroll
    for (int span = 0; span < SPANS; ++span)
      to[span * 8] = {sums[span][0][i], sums[span][0][i + 2], sums[span][1][i], sums[span][1][i + 2]};
  }
  cluster_arrive();
  cluster_wait();
  if (cluster_rank() >= heads || threadIdx.x >= DIM) return;

  const float2 own = lane() < parts ? part_sums[lane()] : float2{LOWEST, 0};
  const float peak = fmaxf(max_across<32>(own.x), sink), weight = fast_exp2(own.x - peak);
  const float total = sum_across<32>(own.y * weight) + fast_exp2(sink - peak);
  float results[OWN] = {};
#pragma unroll
  for (int from = 0; from < PARTS; ++from) {
    const float share = __shfl_sync(WHOLE_WARP, weight, from);
#pragma unroll
    for (int i = 0; i < OWN; ++i)
      results[i] += share * (from < parts ? part_results[from][i * WARPS * 32 + threadIdx.x] : 0);
  }
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    const float result = __fdividef(results[i], total) * (GATED ? sigmoid(widen(gates[i])) : 1);
    out[(batch * KV_HEADS * GROUP + own_head) * DIM + i * WARPS * 32 + own_feature] = narrow(result);
  }
}
