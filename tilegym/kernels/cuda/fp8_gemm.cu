// `x @ weight.T` of float8, with its scales, and then a bias and a residual, or a gate. The launcher defines:
//
//   FLOAT8   e4m3 or e5m2                    SCALING  none, for a result in e4m3; by_row of x and of the weight; or
//   ELEMENT  the type of the result                   by_block: 128 terms of a row of x, and 128x128 of the weight
//   SCALE    that of the weight's scales     GATE     its activation, or none
//
// A block stays on its multiprocessor, and makes tiles of 128x256. Two warpgroups take 64 rows each.
//
// The tensor cores add float8 products with only about 14 bits. So each step of 128 terms starts from zero, and is then
// added to fp32 totals. Two whole sets of sums would not fit in the registers, so a tile's halves take turns in one
// half set. One warpgroup adds while the other multiplies.
#include "fp8_gemm_tiles.cuh"

// Of a thread. The three warpgroups start with 168 each.
constexpr int PRODUCER_REGISTERS = SCALED == Scaling::by_block ? 72 : 40;
constexpr int CONSUMER_REGISTERS = (3 * 168 - PRODUCER_REGISTERS) / 2;

using Totals = float[2][HALF / 2];  // a thread's, in each half

// A warpgroup's operands, for the tensor cores. Made once, and then moved within their low words, the descriptors take
// few instructions on the way from one product to the next.
struct Descriptors {
  u64 high;
  u32 x, weight;

  DEVICE Descriptors(const Operands& first, int warp)
      : high(first.x.descriptor(0, 0, 0) >> 32 << 32),
        x(uniform(first.x.descriptor(0, warp / 4 * 64, 0))),
        weight(uniform(first.weight.descriptor(0, 0, 0))) {}

  DEVICE u64 moved(u32 low, u32 stage, int chunks) const {
    return high | (low + stage * u32{sizeof(Operands) / 16} + chunks);
  }
};

// Starts `sums = x @ weight.T` for one half of a step, 32 terms to an instruction.
DEVICE void start_product(float (&sums)[HALF / 2], const Descriptors& at, u32 stage, int half) {
  pin(sums);
  open_product();
#pragma unroll
  for (int chunk = 0; chunk < 8; chunk += 2)
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %66, 0; "
                 "wgmma.mma_async.sync.aligned.m64n128k32.f32." NAME_OF(FLOAT8) "." NAME_OF(FLOAT8)
                 " {" FIRST_32 ", " NEXT_32 "}, %64, %65, adds, 1, 1; }"
                 : SIXTEEN(sums, 0), SIXTEEN(sums, 16), SIXTEEN(sums, 32), SIXTEEN(sums, 48)
                 : "l"(at.moved(at.x, stage, chunk)), "l"(at.moved(at.weight, stage, half * HALF * 8 + chunk)),
                   "r"(chunk));
  close_product();
}

// The next step's operands and scales are awaited while a product runs, so that only the adding lies between two.
DEVICE void sum_steps(Totals& totals, Shared& shared, Cursor<STAGES>& cursor, int steps, int warp) {
  const int own_row = warp * WARP_ROWS + threadIdx.x % 32 / 4;
  const Descriptors at(shared.operands[0], warp);
  float sums[HALF / 2], upcoming[4] = {1, 1, 1, 1};
  const auto await_step = [&] {
    cursor.await_filled();
    if (SCALED == Scaling::by_block) {
      const StepScales& given = shared.step_scales[cursor.stage];
      for (int i = 0; i < 4; ++i) upcoming[i] = given.of_halves[i / 2] * given.of_rows[own_row + i % 2 * 8];
    }
  };
  await_step();
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const u32 stage = cursor.stage;
    const float scales[4] = {upcoming[0], upcoming[1], upcoming[2], upcoming[3]};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      start_product(sums, at, stage, half);
      if (half == 1) {
        cursor.advance();
        if (step + 1 < steps) await_step();
      }
      await_product<0>(sums);
      if (half == 1) release_in_cluster(shared.ring, stage);
#pragma unroll
      for (int i = 0; i < HALF / 2; ++i) totals[half][i] += sums[i] * scales[2 * half + row_of(i)];
      pin(totals[half]);
    }
  }
}

DEVICE float activate(float x) {
  if (Gate::GATE == Gate::relu) return x < 0 ? 0 : x;  // `fmaxf` would hide a NaN
  if (Gate::GATE == Gate::gelu) return 0.5f * x * erfcf(x * -0.70710678f);
  // For the tanh GELU, (1 + tanh(u)) / 2 is sigmoid(2u).
  const float logit = Gate::GATE == Gate::silu ? x : x * (1.59576912f + 0.07135481f * x * x);
  return __fdividef(x, 1 + fast_exp2(logit * -LOG2_E));
}

// Of each 16 columns a thread has two pairs. The four threads of a row trade them, so that each has a run of four.
DEVICE void send_float8(const Totals& totals, Shared& shared, const TensorMap& out, Place at, int warp) {
  const u32 lane = threadIdx.x % 32;
  u32 words[HALF / 4];
#pragma unroll
  for (int i = 0; i < HALF / 4; ++i) {
    const float* own = &totals[i / 16][i % 16 / 2 * 8 + i % 2 * 2];
    u32 pairs;
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; "
        "mov.b32 %0, {low, high}; }" : "=r"(pairs) : "f"(own[0]), "f"(own[1]), "f"(own[4]), "f"(own[5]));
    words[i] = __byte_perm(__shfl_sync(WHOLE_WARP, pairs, lane % 2 * 2, 4),
                           __shfl_sync(WHOLE_WARP, pairs, lane % 2 * 2 + 1, 4), lane % 4 < 2 ? 0x5410 : 0x7632);
  }
  shared.results.send(warp * WARP_ROWS, words, out, {0, 0, at.row + warp * WARP_ROWS, at.column / 2});
}

DEVICE void scale_and_add_bias(Totals& totals, const Shared& shared, const float (&row_scales)[2], bool has_bias) {
  if (SCALED == Scaling::by_row) {
#pragma unroll
    for (int i = 0; i < HALF; ++i) {
      const float2 pair = shared.column_scales[column_of(i) / 2 + threadIdx.x % 4];
      totals[i / 64][i % 64] *= row_scales[row_of(i)] * (i % 2 ? pair.y : pair.x);
    }
  }
  if (has_bias) {
#pragma unroll
    for (int i = 0; i < HALF; ++i) {
      float pair[2];
      Element::unpack(shared.biases[column_of(i) / 2 + threadIdx.x % 4], pair);
      totals[i / 64][i % 64] += pair[i % 2];
    }
  }
}

DEVICE void add_residual(float (&totals)[HALF / 2], Shared& shared, Cursor<STAGES>& cursor, int warp) {
  u32 words[HALF / 4];
  cursor.await_filled();
  shared.operands[cursor.stage].weight.read(warp * WARP_ROWS, words);
#pragma unroll
  for (int i = 0; i < HALF / 4; ++i) {
    float pair[2];
    Element::unpack(words[i], pair);
    totals[2 * i] += pair[0];
    totals[2 * i + 1] += pair[1];
  }
  pin(totals);  // the reads are over before the stage is given back
  release_in_cluster(shared.ring, cursor.stage);
  cursor.advance();
}

DEVICE void consume(Shared& shared, const TensorMap& out, const Problem& problem, int warp) {
  Cursor<STAGES> cursor{shared.ring};
  Cursor<1> columns{shared.columns_ring};
  problem.for_each_tile([&](Place at) {
    const int first_row = at.row + warp * WARP_ROWS;
    float row_scales[2] = {};
    if (SCALED == Scaling::by_row)
      for (int i = 0; i < 2; ++i) row_scales[i] = problem.scale_of_row(first_row + threadIdx.x % 32 / 4 + 8 * i, 0);
    Totals totals = {};
    sum_steps(totals, shared, cursor, problem.steps, warp);
    if (SCALED == Scaling::none) return send_float8(totals, shared, out, at, warp);

    columns.await_filled();
    scale_and_add_bias(totals, shared, row_scales, !IS_GATED && problem.bias);
    columns.release();
#pragma unroll
    for (int half = 0; half < COLUMNS / HALF; ++half) {
      if (IS_GATED) {
#pragma unroll
        for (int i = 0; i < HALF / 2; ++i) totals[0][i] = activate(totals[0][i]) * totals[1][i];
      } else if (problem.has_residual) {
        add_residual(totals[half], shared, cursor, warp);
      }
      u32 words[HALF / 4];
#pragma unroll
      for (int i = 0; i < HALF / 4; ++i) words[i] = Element::pack(totals[half] + 2 * i);
      shared.results.send(warp * WARP_ROWS, words, out, {0, 0, first_row, at.column + half * HALF});
    }
  });
  await_stores();
}

// The maps of float8 count pairs of bytes. Without a gate, the second weight and its scales are the first again.
extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(32 * (CONSUMER_WARPS + PRODUCER_WARPS), 1)
fp8_gemm(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight,
         const __grid_constant__ TensorMap second_weight, const __grid_constant__ TensorMap residual,
         const __grid_constant__ TensorMap out, const float* x_scales, const void* weight_scales,
         const void* second_scales, const unsigned short* bias, int row_stride, int step_stride, int m, int n,
         int steps, int block_rows, int has_residual) {
  extern __shared__ Shared room[];
  Shared& shared = room[0];
  const Problem problem{x_scales, {weight_scales, second_scales}, bias, row_stride, step_stride,
                        m, n, steps, block_rows, has_residual != 0};
  if (threadIdx.x == 0) {
    // A stage is filled by the copy engine, and by 8 lanes of each warp that loads scales.
    shared.ring.init(CLUSTER * CONSUMER_WARPS, SCALED == Scaling::by_block ? 1 + 2 * 8 : 1);
    shared.columns_ring.init(32 * CONSUMER_WARPS, 32);
    publish_to_copy_engine();
  }
  cluster_arrive();
  cluster_wait();

  const int warp = uniform(threadIdx.x / 32);
  if (warp >= CONSUMER_WARPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    if (warp == CONSUMER_WARPS && is_elected()) load_operands(shared, x, weight, second_weight, residual, problem);
    if (warp == CONSUMER_WARPS + 1 && SCALED != Scaling::none) load_columns(shared, problem);
    if (warp >= CONSUMER_WARPS + 2 && SCALED == Scaling::by_block) load_step_scales(shared, problem, warp % 2);
    __syncwarp();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
    consume(shared, out, problem, warp);
  }
  // A block must not end while another may still arrive at its barriers.
  cluster_arrive_relaxed();
  cluster_wait();
}
