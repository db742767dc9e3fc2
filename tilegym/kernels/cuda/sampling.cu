// From a row of scores to its token in one launch, a cluster to a row: temperature, top-k, top-p, min-p and the race.
//
// The first pass finds the best score of each of 256 groups of threads. The best of those is the greedy token. And as
// k groups reach the k-th of them, no lower score is in the top k. That leaves little more than k *candidates*, which
// one block compares pair by pair. If there are too many, the whole cluster bisects for the cut instead.
//
// Neighbouring runs go to neighbouring threads of the cluster, since the likely tokens often lie together. Probabilities
// are summed as integers, so the order in which candidates arrive changes nothing. Lengths and strides count runs.
#include "rows.cuh"

constexpr int GROUPS = 256, GROUP = CLUSTER * THREADS / GROUPS;
constexpr int ID_BITS = 20;
constexpr u32 LAST_ID = (1 << ID_BITS) - 1;

// Integers in the order of the floats, in which NaN is the highest, and 0 and -0 tie.
DEVICE u32 key_of(float x) {
  const u32 bits = __float_as_uint(__fadd_rn(x, 0));
  return x != x ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}
DEVICE float score_of(u32 key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

// A rank is a key and then an id. Of equal scores, top-p keeps the highest ids, and the lowest wins a maximum.
DEVICE u64 rank_of(float x, u32 id) { return u64(key_of(x)) << ID_BITS | id; }
DEVICE u64 bid_of(float x, u32 id) { return rank_of(x, LAST_ID - id); }
DEVICE u32 bidder_of(u64 bid) { return LAST_ID - (bid & LAST_ID); }

DEVICE u64 mass_of(float x, float peak) { return __float2ull_rn(weight_of(x, peak) * 0x1p40f); }
DEVICE u64 nucleus_of(u64 whole, double top_p) { return max(__double2ull_ru(top_p * whole), 1ull); }

DEVICE float max_or_nan(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

struct Sum {
  DEVICE u64 operator()(u64 x, u64 y) const { return x + y; }
};
struct Max {
  DEVICE u64 operator()(u64 x, u64 y) const { return max(x, y); }
};

// Each of these gives all its threads the answer.
template <int LANES, class Join>
DEVICE u64 across_lanes(u64 x, Join join) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) x = join(x, __shfl_xor_sync(WHOLE_WARP, x, distance));
  return x;
}

template <class Join>
DEVICE u64 across_block(u64 x, Join join) {
  __shared__ u64 of_warps[WARPS];
  x = across_lanes<32>(x, join);
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = x;
  __syncthreads();
  return across_lanes<WARPS>(of_warps[threadIdx.x % WARPS], join);
}

template <class Join>
DEVICE u64 across_cluster(u64 x, Join join) {
  __shared__ u64 of_blocks[CLUSTER];
  cluster_arrive();  // this block has read the last answer
  x = across_block(x, join);
  cluster_wait();
  if (threadIdx.x < CLUSTER) *in_block(threadIdx.x, &of_blocks[cluster_rank()]) = x;
  cluster_arrive();
  cluster_wait();
  return across_lanes<CLUSTER>(of_blocks[threadIdx.x % CLUSTER], join);
}

// The highest number of BITS bits that is enough, or else 0. It leaves out the bits under LOWEST_BIT.
template <int BITS, int LOWEST_BIT = 0, class Test>
DEVICE u64 highest(Test is_enough) {
  u64 found = 0;
#pragma unroll 1
  for (int bit = BITS - 1; bit >= LOWEST_BIT; --bit)
    if (is_enough(found | 1ull << bit)) found |= 1ull << bit;
  return found;
}

struct Row {
  const uint4* scores;
  int runs;
  float scale;  // 1 / temperature

  DEVICE Run scaled(uint4 packed, bool exists = true) const {
    Run run(packed);
#pragma unroll
    for (float& x : run.values) x = exists ? __fmul_rn(x, scale) : minus_infinity();
    return run;
  }

  // Calls `visit` with each of this thread's runs, after its place. Past the row's end, it gets the last place and -inf.
  template <int IN_FLIGHT = 5, class Visit>
  DEVICE void for_each_run(Visit visit) const {
    constexpr int STEP = CLUSTER * THREADS;
#pragma unroll 1
    for (int first = cluster_rank() * THREADS + threadIdx.x; first < runs; first += IN_FLIGHT * STEP) {
      uint4 packed[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) packed[i] = __ldg(scores + min(first + i * STEP, runs - 1));
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i)
        visit(min(first + i * STEP, runs - 1), scaled(packed[i], first + i * STEP < runs));
    }
  }

  template <class Visit>
  DEVICE void for_each(Visit visit) const {
    for_each_run([&](int place, Run run) {
#pragma unroll
      for (int i = 0; i < RUN; ++i) visit(run.values[i], place * RUN + i);
    });
  }

  // Over the whole row.
  template <class Term>
  DEVICE u64 sum(Term term) const {
    u64 total = 0;
    for_each([&](float x, u32 id) { total += term(x, id); });
    return across_cluster(total, Sum());
  }

  // The bid of this thread's best score, or 0 if it has none.
  DEVICE u64 own_best() const {
    u32 best = 0;
    int at = 0;
    for_each_run([&](int place, Run run) {
      float top = run.values[0];
#pragma unroll
      for (float x : run.values) top = max_or_nan(top, x);
      if (key_of(top) > best) best = key_of(top), at = place;
    });
    const Run run = scaled(__ldg(scores + at));
    u64 bid = 0;
#pragma unroll
    for (int i = 0; i < RUN; ++i) bid = max(bid, bid_of(run.values[i], at * RUN + i));
    return best ? bid : 0;
  }
};

struct Race {
  const float* delays;
  float peak, log_min_p;

  // The highest wins. The hardware's logarithm errs about as much as the difference is rounded.
  DEVICE float speed(float x, float delay) const {
    const float relative = x - peak;  // large scores would round the delay away
    return relative >= log_min_p ? relative - __logf(delay) : minus_infinity();
  }

  // Among all of a row's tokens from the rank `cut` on.
  DEVICE u64 run(const Row& row, u64 cut) const {
    float best = minus_infinity();
    u32 winner = 0;
    row.for_each_run<CUTS ? 1 : 5>([&](int place, Run run) {
      alignas(16) float own[RUN];
#pragma unroll
      for (int i = 0; i < RUN; i += 4) *(float4*)(own + i) = __ldg((const float4*)(delays + place * RUN + i));
#pragma unroll
      for (int i = 0; i < RUN; ++i) {
        const u32 id = place * RUN + i;
        const float offer = speed(run.values[i], own[i]);
        if (offer > best && (!CUTS || rank_of(run.values[i], id) >= cut)) best = offer, winner = id;
      }
    });
    return across_cluster(bid_of(best, winner), Max());
  }
};

// The lowest rank that top-k and top-p keep. It takes a pass over the row for each bit.
DEVICE u64 bisect_cut(const Row& row, float peak, int top_k, double top_p) {
  const auto has_k = [&](u64 key) { return row.sum([&](float x, u32) { return key_of(x) >= key; }) >= top_k; };
  const u64 of_top_k = top_k ? highest<32>(has_k) << ID_BITS : 0;
  if (top_p >= 1) return of_top_k;
  const auto mass_from = [&](u64 rank) {
    return row.sum([&](float x, u32 id) { return rank_of(x, id) >= rank ? mass_of(x, peak) : 0; });
  };
  const u64 nucleus = nucleus_of(mass_from(of_top_k), top_p);
  return highest<32 + ID_BITS>([&](u64 rank) { return mass_from(rank) >= nucleus; });
}

// A key that at least k groups reach, and little less than the k-th best group's.
DEVICE u32 bound_of_top_k(const u64* of_groups, int top_k) {
  __shared__ u32 bound;
  if (threadIdx.x < 32) {
    u32 keys[GROUPS / 32];
#pragma unroll
    for (int i = 0; i < GROUPS / 32; ++i) keys[i] = of_groups[i * 32 + threadIdx.x] >> ID_BITS;
    const u32 found = highest<32, 12>([&](u32 key) {
      int count = 0;
#pragma unroll
      for (u32 own : keys) count += own >= key;
      return __reduce_add_sync(WHOLE_WARP, count) >= top_k;
    });
    if (threadIdx.x == 0) bound = max(found, key_of(LOWEST));
  }
  __syncthreads();
  return bound;
}

// One block's work: a thread for each candidate.
DEVICE u64 race_candidates(const u64* ranks, int count, const Race& race, int top_k, double top_p) {
  __shared__ u64 masses[THREADS];
  const bool exists = threadIdx.x < count;
  const u64 rank = ranks[exists ? threadIdx.x : 0];
  const u32 id = rank & LAST_ID;
  const float x = score_of(rank >> ID_BITS), delay = __ldg(race.delays + id);
  const u64 mass = masses[threadIdx.x] = mass_of(x, race.peak);
  __syncthreads();
  int better = 0;
  u64 mass_before = 0;
#pragma unroll 8
  for (int i = 0; i < (exists ? count : 0); ++i) {
    better += ranks[i] > (rank | LAST_ID);
    mass_before += ranks[i] > rank ? masses[i] : 0;
  }
  bool stays = exists && better < top_k;
  if (top_p < 1) stays &= mass_before < nucleus_of(across_block(stays ? mass : 0, Sum()), top_p);
  return across_block(stays ? bid_of(race.speed(x, delay), id) : 0, Max());
}

// The launcher defines RACES, for whether there are delays, and CUTS, for whether there is a top-k or a top-p.
extern "C" __global__ void __cluster_dims__(CLUSTER) __launch_bounds__(THREADS, 1024 / THREADS)
choose_tokens(const uint4* scores, i64 stride, int runs, const float* delays, i64 delay_stride, float scale, int top_k,
              double top_p, float log_min_p, i64* out) {
  __shared__ u64 of_groups[GROUPS], candidates[THREADS];
  __shared__ int listed;
  const i64 index = cluster_index();
  const Row row{scores + index * stride, runs, scale};
  announce_start();
  if (threadIdx.x == 0) listed = 0;

  const u64 own = row.own_best(), of_group = across_lanes<GROUP>(own, Max());
  cluster_wait();
  if (threadIdx.x % GROUP < CLUSTER)
    *in_block(threadIdx.x % GROUP, &of_groups[(cluster_rank() * THREADS + threadIdx.x) / GROUP]) = of_group;
  cluster_arrive();
  cluster_wait();
  u64 winner = 0;
#pragma unroll
  for (int i = 0; i < GROUPS; i += 32) winner = max(winner, of_groups[i + threadIdx.x % 32]);
  winner = across_lanes<32>(winner, Max());
  const Race race{delays + index * delay_stride, score_of(winner >> ID_BITS), log_min_p};
  const bool is_sound = fabsf(race.peak) <= -LOWEST;

  if (RACES && is_sound) {
    int count = THREADS + 1;
    if (CUTS && top_k) {
      const u32 bound = bound_of_top_k(of_groups, top_k);
      if (own >> ID_BITS >= bound)
        row.for_each([&](float x, u32 id) {
          if (x < score_of(bound)) return;
          const int place = atomicAdd(in_block(0, &listed), 1);
          if (place < THREADS) *in_block(0, &candidates[place]) = rank_of(x, id);
        });
      cluster_arrive();
      cluster_wait();
      count = *in_block(0, &listed);
      cluster_arrive();  // the first block has to last until the others have read that
      if (count <= THREADS && cluster_rank() == 0) winner = race_candidates(candidates, count, race, top_k, top_p);
      cluster_wait();
    }
    if (count > THREADS) winner = race.run(row, CUTS ? bisect_cut(row, race.peak, top_k, top_p) : 0);
  }
  if (cluster_rank() == 0 && threadIdx.x == 0) out[index] = bidder_of(winner), out[gridDim.x / CLUSTER + index] = is_sound;
}
