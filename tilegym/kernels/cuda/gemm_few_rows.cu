// Products of 2 to 8 tokens, as in checking a draft or decoding a small batch. They take little longer than one token's.
//
// Each of a block's WARPS keeps WIDTH columns of all the tokens in registers. The same columns of the block's weights
// stream past, 8 rows in a turn, through a ring in shared memory. A lane copies exactly what it will later multiply, so
// it waits for nobody. After every few turns the warps add up their sums.
//
//     lane 4r + c    holds token r, and reads the turn's row r:   | c=0 | c=1 | c=2 | c=3 | c=0 | ...   a run each
#include "chain.cuh"
#include "pairs.cuh"
#include "products.cuh"
#include "share.cuh"
#include "small_loads.cuh"

constexpr int TOKENS = 8, TURN = 8, BATCH = 4 * TURN;  // the last two count rows of weights
constexpr int OWN_RUNS = WIDTH / 32;                   // a lane's, of a token or a row

struct Shared {
  uint4 ring[WARPS][STAGES][OWN_RUNS][32];
  float sums[2][WARPS][TOKENS][BATCH + 8];  // one batch is added up while the next is made; padded against bank conflicts
  float squares[TOKENS][WARPS];
};

DEVICE int first_column() { return warp() * WIDTH + lane() % 4 * 8; }  // its later runs follow at steps of 32
DEVICE bool is_in_row(int run) { return (WARPS - 1) * WIDTH + run * 32 + 32 <= DEPTH || first_column() < DEPTH - run * 32; }

DEVICE void normalize(Run (&x)[OWN_RUNS], const Bits* gains, float eps, float offset, float (&squares)[WARPS]) {
  float sum = 0;
#pragma unroll
  for (int run = 0; run < OWN_RUNS; ++run)
    for (const float value : WideRun(x[run]).values) sum += value * value;
  sum = sum_across<4>(sum);
  if (lane() % 4 == 0) squares[warp()] = sum;
  __syncthreads();
  sum = 0;
#pragma unroll
  for (int from = 0; from < WARPS; ++from) sum += squares[from];
  const float scale = rsqrtf(sum * (1.0f / DEPTH) + eps);
#pragma unroll
  for (int run = 0; run < OWN_RUNS; ++run) {
    if (!is_in_row(run)) continue;
    for (u32& word : x[run].words) asm volatile("" : "+r"(word));  // widens anew, as the floats above would spill
    WideRun wide = WideRun(x[run]).times(scale);
    wide.apply_gains(Run::at(gains + first_column() + run * 32), offset);
    x[run] = wide.narrowed();
  }
}

// `count` results for each token, from `first` on, whose sums are a batch's.
DEVICE void finish(const Products& products, const float (&sums)[WARPS][TOKENS][BATCH + 8], int tokens, int first, int count) {
  constexpr int RESULTS = BATCH / SIDES;
  for (int place = threadIdx.x; place < tokens * RESULTS; place += WARPS * 32) {
    const int token = place / RESULTS, result = place % RESULTS;
    if (result >= count) continue;
    const Product own = products.owner_of(first + result);
    const i64 index = first + result - own.first, at = token * own.count + index;
    const Bits bias = own.bias ? own.bias[index] : 0, residual = own.residual ? own.residual[at] : 0;
    float totals[SIDES] = {};
#pragma unroll
    for (int from = 0; from < WARPS; ++from)
      for (int side = 0; side < SIDES; ++side) totals[side] += sums[from][token][result * SIDES + side];
    own.out[at] = narrow(ACTIVATION(totals[0] + widen(bias)) * (GATED ? totals[SIDES - 1] : 1) + widen(residual));
  }
}

extern "C" __global__ void __launch_bounds__(WARPS * 32)
    project_rows(const __grid_constant__ Products products, const Bits* x, const Bits* gains, float eps, float offset,
                 int results, int tokens) {
  extern __shared__ Shared room[];
  Shared& shared = room[0];
  const Share share(results);
  const int rows = share.count * SIDES, own_row = lane() / 4;

  // A row past the block's last is not copied, and its sums are never used.
  const auto weights_for = [&](int turn) {
    const int row = turn * TURN + own_row;
    return row < rows ? products.weights_in(share.first, row) + first_column() : nullptr;
  };
  const auto request = [&](const Bits* weights, int stage, int run) {
    const u32 place = shared_address(&shared.ring[warp()][stage][run][lane()]);
    start_small_load_if<16>(weights && is_in_row(run), place, weights + run * 32);
    end_group_of_small_loads();
  };
  let_next_kernel_start();
#pragma unroll 1
  for (int stage = 0; stage < STAGES; ++stage) {
    const Bits* weights = weights_for(stage);
#pragma unroll
    for (int run = 0; run < OWN_RUNS; ++run) request(weights, stage, run);
  }
  if (NORMED && threadIdx.x * 64 < DEPTH) asm volatile("prefetch.global.L2 [%0];" ::"l"(gains + threadIdx.x * 64));

  await_inputs();
  const Bits* own = x + own_row * DEPTH + first_column();
  Run own_x[OWN_RUNS];
#pragma unroll
  for (int run = 0; run < OWN_RUNS; ++run)
    own_x[run] = own_row < tokens && is_in_row(run) ? Run::at(own + run * 32) : Run{};
  if (NORMED) normalize(own_x, gains, eps, offset, shared.squares[own_row]);

#pragma unroll 1
  for (int turn = 0, stage = 0; turn * TURN < rows; ++turn, stage = stage + 1 < STAGES ? stage + 1 : 0) {
    const Bits* later = weights_for(turn + STAGES);
    float first[4] = {}, second[4] = {};
#pragma unroll
    for (int run = 0; run < OWN_RUNS; ++run) {
      await_small_loads<STAGES * OWN_RUNS - 1>();
      const Bits* arrived = reinterpret_cast<const Bits*>(&shared.ring[warp()][stage][run][lane()]);
      const Run weights = is_in_row(run) ? Run::at(arrived) : Run{};
      // The tensor cores take 16 tokens, so each half of a run poses as one. Only the sums of matching halves are used.
      mma(first, own_x[run].words, own_x[run].words + 2, weights.words);
      mma(second, own_x[run].words, own_x[run].words + 2, weights.words + 2);
      request(later, stage, run);
    }
    const int batch = turn * TURN / BATCH, in_batch = turn * TURN % BATCH;
    auto& sums = shared.sums[batch % 2];
    reinterpret_cast<float2*>(sums[warp()][own_row] + in_batch)[lane() % 4] = {first[0] + second[2], first[1] + second[3]};
    if (in_batch + TURN < BATCH && (turn + 1) * TURN < rows) continue;
    __syncthreads();
    finish(products, sums, tokens, share.first + batch * BATCH / SIDES, share.count - batch * BATCH / SIDES);
  }
}
