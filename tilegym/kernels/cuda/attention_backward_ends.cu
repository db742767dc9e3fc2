// The two small passes at the ends of attention's backward pass. Memory's bandwidth bounds both.
#include "attention_backward.cuh"

constexpr int THREADS = 256, ROW_LANES = 8;

DEVICE float dot(uint4 left, uint4 right) {
  const u32 words[2][4] = {{left.x, left.y, left.z, left.w}, {right.x, right.y, right.z, right.w}};
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    float a[2], b[2];
    Element::unpack(words[0][i], a);
    Element::unpack(words[1][i], b);
    sum = fmaf(a[1], b[1], fmaf(a[0], b[0], sum));
  }
  return sum;
}

// A block for each tile of queries. A query's delta, the sum of P dP, is also that of its result times dO. The LSE's
// gradient, if there is one, adds P times itself to dS, so it comes off delta. `counters` may be null.
extern "C" __global__ void __launch_bounds__(THREADS)
prepare(Heads out, Heads grad, const float* maxima, const float* totals, const float* grad_lse, PerQuery* per_query,
        u32* counters) {
  constexpr int AT_ONCE = THREADS / ROW_LANES, ROUNDS = QUERIES / AT_ONCE;
  const u32 tiles = (out.tokens + QUERIES - 1) / QUERIES, head = blockIdx.x / tiles, heads = out.heads;
  const int first_query = blockIdx.x % tiles * QUERIES, row = threadIdx.x / ROW_LANES, lane = threadIdx.x % ROW_LANES;
  float delta = 0;  // of round `lane`
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    float sum = 0;
#pragma unroll
    for (int feature = 0; feature < FEATURES; feature += 8 * ROW_LANES) {
      const Corner at{int(head / heads), int(head % heads), first_query + round * AT_ONCE + row, feature + 8 * lane};
      sum += dot(out.has(at) ? out[at] : uint4{}, out.has(at) ? grad[at] : uint4{});
    }
    sum = sum_across<ROW_LANES>(sum);
    if (lane == round) delta = sum;
  }
  if (lane < ROUNDS) {
    const int place = lane * AT_ONCE + row;
    const i64 query = head * out.tokens + first_query + place;
    const bool is_blind = first_query + place >= out.tokens || totals[query] == 0;
    per_query[blockIdx.x].lse[place] = is_blind ? -minus_infinity() : fmaf(maxima[query], LOG2_E, log2f(totals[query]));
    per_query[blockIdx.x].delta[place] = is_blind ? 0 : delta - (grad_lse ? grad_lse[query] : 0);
  }
  if (counters && threadIdx.x == 0) {
    counters[1 + blockIdx.x] = 0;
    if (blockIdx.x == 0) counters[0] = 0;
  }
}

// A gradient that is still in fp32, and perhaps in parts.
struct Unfinished {
  Heads out;
  const Slab* parts;  // [share, batch, head, slab]
  i64 shares, slabs_per_head;
  i64 slabs;  // of one share; 0 if there is nothing to do
};

// A thread for each 8 columns of the two rows that four threads held. It adds the shares in order.
DEVICE void add_up_slab(const Unfinished& gradient, u32 slab, float factor) {
  const int chunk = threadIdx.x % (FEATURES / 8), row = threadIdx.x / (FEATURES / 8);
  float sums[2][8] = {};
#pragma unroll 2
  for (int share = 0; share < gradient.shares; ++share) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 part = gradient.parts[share * gradient.slabs + slab].chunks[chunk][4 * row + i];
      sums[0][2 * i] += part.x, sums[0][2 * i + 1] += part.y;
      sums[1][2 * i] += part.z, sums[1][2 * i + 1] += part.w;
    }
  }
  const u32 per_head = gradient.slabs_per_head, head = slab / per_head, heads = gradient.out.heads;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    u32 words[4];
    round_pairs(words, sums[half], factor);
    const Corner at{int(head / heads), int(head % heads), int(slab % per_head * WARP_ROWS + 8 * half + row), 8 * chunk};
    if (gradient.out.has(at)) gradient.out[at] = {words[0], words[1], words[2], words[3]};
  }
}

// A block for each slab. Those with several shares take longest, so they come first.
extern "C" __global__ void __launch_bounds__(FEATURES)
add_up(Unfinished grad_k, Unfinished grad_v, Unfinished grad_q, float scale) {
  const u32 slab = blockIdx.x;
  if (slab < grad_k.slabs) add_up_slab(grad_k, slab, scale);
  else if (slab < grad_k.slabs + grad_v.slabs) add_up_slab(grad_v, slab - grad_k.slabs, 1);
  else add_up_slab(grad_q, slab - grad_k.slabs - grad_v.slabs, scale);
}
