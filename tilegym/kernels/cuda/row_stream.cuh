// One warp's dot products of a vector with many rows of weights. The vector stays in registers, and the rows stream
// through a ring in shared memory that is the warp's own, so no warp waits for another.
//
//     a block's rows    |--- warp 0 ---|--- warp 1 ---|     team 0     Here TEAM is 2 and WARPS is 4.
//                       |--- warp 2 ---|--- warp 3 ---|     team 1     Each piece is up to WIDTH columns.
//                       |--- warp 0 ---|--- warp 1 ---|     team 0, on its next turn
//
// In a chain the rings fill before the vector exists, which keeps memory busy through the short kernels in between.
#pragma once
#include "chain.cuh"
#include "copies.cuh"
#include "pairs.cuh"
#include "runs.cuh"
#include "share.cuh"

constexpr int TEAMS = WARPS / TEAM, RUNS = (WIDTH + 255) / 256;

// Through a shuffle, the compiler knows that the lanes agree, as the copy engine needs.
DEVICE int own_warp() { return __shfl_sync(WHOLE_WARP, warp(), 0); }

// A piece of a row, spread over a warp.
struct Piece {
  Run runs[RUNS] = {};

  DEVICE void load(const Bits* from, int width) {
#pragma unroll
    for (int i = 0; i < RUNS; ++i)
      if (const int column = (i * 32 + lane()) * 8; column < width) runs[i] = Run::at(from + column);
  }

  // For an RMSNorm, whose one factor can wait for the results. Gives the sum of squares, and in `factor` what the
  // products have to be multiplied by: in fp16 the piece is scaled, to stay in range.
  DEVICE float apply_gains(const Piece& gains, float offset, float& factor) {
    WideRun wide[RUNS];
    float squares = 0;
#pragma unroll
    for (int i = 0; i < RUNS; ++i) squares += (wide[i] = runs[i]).apply_gains(gains.runs[i], offset);
    squares = sum_across<32>(squares);
    const float scale = FRACTION_BITS == f16::FRACTION_BITS ? rsqrtf(squares / WIDTH + 1e-12f) : 1;
#pragma unroll
    for (int i = 0; i < RUNS; ++i) runs[i] = wide[i].times(scale).narrowed();
    factor = 1 / scale;
    return squares;
  }

  // Lane 0 gets it. The tensor cores multiply each four lanes' share of one piece by every share of the other, and only
  // the diagonal is wanted. That is still far fewer instructions than widening the weights would be.
  DEVICE float dot(const Piece& other) const {
    float first[4] = {}, second[4] = {};
#pragma unroll
    for (int i = 0; i < RUNS; ++i) {
      mma(first, runs[i].words, runs[i].words + 2, other.runs[i].words);
      mma(second, runs[i].words, runs[i].words + 2, other.runs[i].words + 2);
    }
    float sum = lane() / 4 % 2 ? first[1] + second[3] : first[0] + second[2];
    sum += __shfl_xor_sync(WHOLE_WARP, sum, 4);  // the diagonal is in lanes 0, 4, 9, 13, 18, 22, 27 and 31
    sum += __shfl_xor_sync(WHOLE_WARP, sum, 9);
    return sum + __shfl_xor_sync(WHOLE_WARP, sum, 18);
  }
};

// `locate` gives the warp's piece of each of the block's `rows`. Its ring holds `stages` of them.
template <class Locate>
struct RowStream {
  const Locate locate;
  const int width, stages, team = own_warp() / TEAM, turns;
  Bits* ring;
  Barrier* arrived;
  float* parts;  // `[rows][TEAM]`: the products

  DEVICE RowStream(Locate locate, int rows, int width, int stages)
      : locate(locate), width(width), stages(stages), turns((rows - team + TEAMS - 1) / TEAMS) {
    extern __shared__ __align__(128) Bits rings[];
    Barrier* barriers = reinterpret_cast<Barrier*>(rings + WARPS * stages * WIDTH);
    ring = rings + own_warp() * stages * WIDTH, arrived = barriers + own_warp() * stages;
    parts = reinterpret_cast<float*>(barriers + WARPS * stages);
    if (lane() < stages) arrived[lane()].init(1);
    publish_to_copy_engine();
    __syncwarp();
  }

  DEVICE void request(int turn, int stage) {
    const Bits* from = locate(u32(turn * TEAMS + team));
    if (is_elected()) {
      arrived[stage].arrive_expecting(width * 2);
      start_last_load(ring + stage * WIDTH, from, width * 2, arrived[stage]);
    }
  }

  DEVICE void start() {
    let_next_kernel_start();
#pragma unroll 1
    for (int turn = 0; turn < min(stages, turns); ++turn) request(turn, turn);
  }

  // Fills `parts`, for the whole block.
  DEVICE void multiply(const Piece& x, float factor) {
    float* part = parts + own_warp();
    Piece weights;
#pragma unroll 1
    for (int turn = 0, stage = 0, parity = 0; turn < turns; ++turn, part += WARPS) {
      arrived[stage].wait(parity);
      weights.load(ring + stage * WIDTH, width);
      const float product = x.dot(weights);
      __syncwarp();  // all lanes are done with the stage
      if (lane() == 0) *part = product * factor;
      if (turn + stages < turns) request(turn + stages, stage);
      if (++stage == stages) stage = 0, parity ^= 1;
    }
    __syncthreads();
  }
};

DEVICE float team_sum(const float* parts) {
  float sum = 0;
#pragma unroll
  for (int member = 0; member < TEAM; ++member) sum += parts[member];
  return sum;
}
