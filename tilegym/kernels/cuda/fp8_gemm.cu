// `x @ weight.T` of float8, with a scale for each 128 terms of a row of x, and for each 128x128 of the weight.
// The launcher defines FLOAT8 as e4m3 or e5m2. ELEMENT is the result's type.
//
// Each step's product starts from zero, and is scaled as it is added to the fp32 totals. With a second set of sums
// beside the totals, a tile compiler has room for only 64x128 on four warps, and then waits for its operands. Here a
// warpgroup has 128x128 totals and makes them in two halves, through one set of sums. Two warpgroups share the weights,
// and one scales while the other multiplies.
#include "ring.cuh"
#include "wgmma.cuh"

constexpr int ROWS = 256, COLUMNS = 128, STAGES = 4;  // a step is one panel deep: 128 bytes
constexpr int CONSUMER_WARPS = 8, PRODUCER_WARPS = 4, WARP_ROWS = 16, HALF_ROWS = 64;
constexpr int BAND = 8;  // rows of tiles

struct Operands {
  SharedTile<ROWS, PANEL_COLUMNS> x;
  SharedTile<COLUMNS, PANEL_COLUMNS> weight;
};

struct Shared {
  Operands operands[STAGES];
  SharedTile<CONSUMER_WARPS * WARP_ROWS, COLUMNS> results;
  Ring<STAGES> ring;
};
static_assert(sizeof(Shared) == 225 * 1024, "fp8_gemm.py asks for this much");

struct Place {
  int row, column;  // in tiles
};

struct Problem {
  const float *x_scales, *weight_scales;  // [steps, m] and [columns, steps]
  int m, rows, columns, steps;

  DEVICE int tiles() const { return rows * columns; }

  // Down a band of rows before moving right, so that blocks which run together share operands in the L2 cache.
  DEVICE Place place_of(int tile) const {
    const int first = tile / (BAND * columns) * BAND, within = tile % (BAND * columns);
    const int height = min(BAND, rows - first);
    return {first + within % height, within / height};
  }
};

DEVICE void produce(Shared& shared, const TensorMap& x, const TensorMap& weight, const Problem& problem) {
  Cursor<STAGES> cursor{shared.ring};
  for (int tile = blockIdx.x; tile < problem.tiles(); tile += gridDim.x) {
    const Place at = problem.place_of(tile);
#pragma unroll 1
    for (int step = 0; step < problem.steps; ++step, cursor.advance()) {
      Operands& operands = shared.operands[cursor.stage];
      cursor.await_emptied();
      cursor.filled().arrive_expecting(sizeof(Operands));
      start_load(&operands.x, x, {0, 0, at.row * ROWS, step * PANEL_COLUMNS}, cursor.filled());
      start_load(&operands.weight, weight, {0, 0, at.column * COLUMNS, step * PANEL_COLUMNS}, cursor.filled());
    }
  }
}

// Starts `sums = x[first_row : first_row + 64] @ weight.T`, 32 terms to an instruction.
DEVICE void start_product(float (&sums)[COLUMNS / 2], const Operands& operands, int first_row) {
  pin(sums);
  open_product();
#pragma unroll
  for (int chunk = 0; chunk < 8; chunk += 2)
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %66, 0; "
                 "wgmma.mma_async.sync.aligned.m64n128k32.f32." NAME_OF(FLOAT8) "." NAME_OF(FLOAT8)
                 " {" FIRST_32 ", " NEXT_32 "}, %64, %65, adds, 1, 1; }"
                 : SIXTEEN(sums, 0), SIXTEEN(sums, 16), SIXTEEN(sums, 32), SIXTEEN(sums, 48)
                 : "l"(operands.x.descriptor(0, first_row, chunk)), "l"(operands.weight.descriptor(0, 0, chunk)),
                   "r"(chunk));
  close_product();
}

// Those of one step, for a thread's two rows in each half.
struct Scales {
  float of_x[4], of_weight;

  DEVICE Scales multiplied() const {
    return {{of_x[0] * of_weight, of_x[1] * of_weight, of_x[2] * of_weight, of_x[3] * of_weight}, 1};
  }
};

// Not by `__ldg`: ptxas would move those loads down to their use.
DEVICE Scales load_scales(const Problem& problem, int row, int column, int step) {
  Scales scales{{}, problem.weight_scales[i64{column} * problem.steps + step]};
  const float* of_x = problem.x_scales + i64{step} * problem.m + row;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int below = i / 2 * HALF_ROWS + i % 2 * 8;
    if (row + below < problem.m) scales.of_x[i] = of_x[below];
  }
  return scales;
}

DEVICE void consume(Shared& shared, const TensorMap& out, const Problem& problem, int warp) {
  const int group_row = warp / 4 * 2 * HALF_ROWS, warp_row = group_row + warp % 4 * WARP_ROWS;
  Cursor<STAGES> cursor{shared.ring};
  float sums[COLUMNS / 2] = {};
  for (int tile = blockIdx.x; tile < problem.tiles(); tile += gridDim.x) {
    const Place at = problem.place_of(tile);
    const int first_row = at.row * ROWS + warp_row, own_row = first_row + threadIdx.x % 32 / 4;
    float totals[2][COLUMNS / 2] = {};
    Scales scales = load_scales(problem, own_row, at.column, 0).multiplied();
#pragma unroll 1
    for (int step = 0; step < problem.steps; ++step) {
      const Scales upcoming = load_scales(problem, own_row, at.column, min(step + 1, problem.steps - 1));
      cursor.await_filled();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        start_product(sums, shared.operands[cursor.stage], group_row + half * HALF_ROWS);
        await_product<0>(sums);
        if (half == 1) cursor.release_for_warp();
#pragma unroll
        for (int i = 0; i < COLUMNS / 2; ++i) totals[half][i] += sums[i] * scales.of_x[2 * half + row_of(i)];
        pin(totals[half]);
      }
      scales = upcoming.multiplied();
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 words[COLUMNS / 4];
#pragma unroll
      for (int i = 0; i < COLUMNS / 4; ++i) words[i] = Element::pack(totals[half] + 2 * i);
      shared.results.send(warp * WARP_ROWS, words, out, {0, 0, first_row + half * HALF_ROWS, at.column * COLUMNS});
    }
  }
  await_stores();
}

// The maps of x and the weight count pairs of bytes. The rest is a `Problem`.
extern "C" __global__ void __launch_bounds__(32 * (CONSUMER_WARPS + PRODUCER_WARPS), 1)
fp8_gemm(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight,
         const __grid_constant__ TensorMap out, const float* x_scales, const float* weight_scales, int m, int rows,
         int columns, int steps) {
  extern __shared__ Shared room[];
  Shared& shared = room[0];
  const Problem problem{x_scales, weight_scales, m, rows, columns, steps};
  if (threadIdx.x == 0) {
    shared.ring.init(CONSUMER_WARPS);
    publish_to_copy_engine();
  }
  __syncthreads();

  const int warp = uniform(threadIdx.x / 32);
  if (warp >= CONSUMER_WARPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (warp == CONSUMER_WARPS && is_elected()) produce(shared, x, weight, problem);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    consume(shared, out, problem, warp);
  }
}
