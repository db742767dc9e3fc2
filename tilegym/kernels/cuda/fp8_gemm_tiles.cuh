// The tiles of a float8 product: their order, their place in shared memory, and the warps that bring them there.
#pragma once
#define CLUSTER 2  // blocks, each of which loads one half of the weights for both
#include "cluster.cuh"
#include "ring.cuh"
#include "wgmma.cuh"

enum class Scaling { none, by_row, by_block };
enum class Gate { none, silu, gelu, gelu_tanh, relu };
constexpr Scaling SCALED = Scaling::SCALING;
constexpr bool IS_GATED = Gate::GATE != Gate::none;

// A tile has two halves of weights: neighbours, or the same rows of gate and up. A step is one panel deep: 128 bytes.
constexpr int ROWS = 128, HALF = 128, COLUMNS = IS_GATED ? HALF : 2 * HALF, STAGES = 4;
constexpr int CONSUMER_WARPS = 8, PRODUCER_WARPS = 4;
constexpr int BAND = 8;  // rows of a cluster's tiles

struct Operands {
  SharedTile<ROWS, PANEL_COLUMNS> x;
  SharedTile<HALF, 2 * PANEL_COLUMNS> weight;  // a panel for each half. It also fits half a tile of the residual
};

struct alignas(16) StepScales {
  float of_rows[ROWS], of_halves[2];
};

struct Shared {
  Operands operands[STAGES];
  SharedTile<ROWS, HALF> results;
  union {
    StepScales step_scales[STAGES];  // by block
    float2 column_scales[HALF];      // by row; of two neighbours
  };
  u32 biases[HALF];  // also in pairs
  Ring<STAGES> ring;
  Ring<1> columns_ring;
};
static_assert(sizeof(Shared) == 227 * 1024, "fp8_gemm.py asks for this much");

// An element of a dense array of bf16, f16 or f32.
template <class Type>
DEVICE float element_of(const void* array, int index) {
  float values[2];
  Type::unpack(Type::PER_WORD == 1 ? static_cast<const u32*>(array)[index]
                                   : static_cast<const unsigned short*>(array)[index], values);
  return values[0];
}

struct Place {
  int row, column;  // of a tile's first result

  DEVICE int weight_row(int half) const { return IS_GATED ? column : column + half * HALF; }
};

struct Problem {
  const float* x_scales;         // [m, steps] or [m, 1]
  const void* weight_scales[2];  // for each half: dense, with a row for each `block_rows` of the weight
  const unsigned short* bias;    // or null
  int row_stride, step_stride;   // of `x_scales`
  int m, n, steps, block_rows;
  bool has_residual;

  // A cluster's blocks take tiles one below the other. Clusters go down a band of rows before moving right, so that
  // those which run together share operands in the L2 cache.
  template <class Work>
  DEVICE void for_each_tile(Work work) const {
    const int rows = (m + CLUSTER * ROWS - 1) / (CLUSTER * ROWS), columns = (n + COLUMNS - 1) / COLUMNS;
#pragma unroll 1
    for (int tile = cluster_index(); tile < rows * columns; tile += gridDim.x / CLUSTER) {
      const int first = tile / (BAND * columns) * BAND, within = tile % (BAND * columns);
      const int height = min(BAND, rows - first);
      work(Place{((first + within % height) * CLUSTER + cluster_rank()) * ROWS, within / height * COLUMNS});
    }
  }

  // Rows past the end get the last one's scales.
  DEVICE float scale_of_row(int row, int step) const {
    return x_scales[min(row, m - 1) * row_stride + step * step_stride];
  }
};

// Each block's producer writes to all blocks of the cluster, so it has to hear from all their warps.
DEVICE void release_in_cluster(Ring<STAGES>& ring, u32 stage) {
  __syncwarp();
  if (threadIdx.x % 32 < CLUSTER) ring.emptied[stage].arrive_in_block(threadIdx.x % 32);
}

// One thread's work. The residual follows a tile's operands through the ring, so it is there when the sums are done.
DEVICE void load_operands(Shared& shared, const TensorMap& x, const TensorMap& weight, const TensorMap& second_weight,
                          const TensorMap& residual, const Problem& problem) {
  const int half = cluster_rank();
  Cursor<STAGES> cursor{shared.ring};
  problem.for_each_tile([&](Place at) {
#pragma unroll 1
    for (int step = 0; step < problem.steps; ++step, cursor.advance()) {
      Operands& operands = shared.operands[cursor.stage];
      cursor.await_emptied();
      cursor.filled().arrive_expecting(sizeof(Operands));
      start_load(&operands.x, x, {0, 0, at.row, step * PANEL_COLUMNS}, cursor.filled());
      start_multicast<CLUSTER>(operands.weight.chunks[half], half == 0 ? weight : second_weight,
                               {0, 0, at.weight_row(half), step * PANEL_COLUMNS}, cursor.filled());
    }
    if (!problem.has_residual) return;
#pragma unroll 1
    for (int column = at.column; column < at.column + COLUMNS; column += HALF, cursor.advance()) {
      auto& room = shared.operands[cursor.stage].weight;
      cursor.await_emptied();
      cursor.filled().arrive_expecting(sizeof(room));
      start_load(room.chunks[0], residual, {0, 0, at.row, column}, cursor.filled());
      start_load(room.chunks[1], residual, {0, 0, at.row, column + PANEL_COLUMNS}, cursor.filled());
    }
  });
}

// The work of two warps, each on 64 rows. A row's scales may lie side by side, so four lanes load four steps of it at
// once, and then hand them over in turn. The next four are on their way by then.
DEVICE void load_step_scales(Shared& shared, const Problem& problem, int half) {
  constexpr int AT_ONCE = 4, LANE_ROWS = 8;
  const int turn = threadIdx.x % AT_ONCE, first_row = half * ROWS / 2 + threadIdx.x % 32 / AT_ONCE * LANE_ROWS;
  const int stages = problem.steps + (problem.has_residual ? COLUMNS / HALF : 0);
  const void* weight_scales = half ? problem.weight_scales[1] : problem.weight_scales[0];
  struct Own {
    float of_rows[LANE_ROWS], of_half;
  };
  Cursor<STAGES> cursor{shared.ring};
  problem.for_each_tile([&](Place at) {
    const auto load = [&](int stage) {
      const int step = min(stage + turn, problem.steps - 1), block = min(at.weight_row(half), problem.n - 1) / HALF;
      Own own{{}, element_of<SCALE>(weight_scales, block * problem.steps + step)};
#pragma unroll
      for (int i = 0; i < LANE_ROWS; ++i) own.of_rows[i] = problem.scale_of_row(at.row + first_row + i, step);
      return own;
    };
    Own upcoming = load(0);
#pragma unroll 1
    for (int first = 0; first < stages; first += AT_ONCE) {
      const Own own = upcoming;
      upcoming = load(first + AT_ONCE);
#pragma unroll 1
      for (int stage = first; stage < min(first + AT_ONCE, stages); ++stage, cursor.advance()) {
        cursor.await_emptied();
        if (stage % AT_ONCE == turn) {
          StepScales& scales = shared.step_scales[cursor.stage];
#pragma unroll
          for (int i = 0; i < LANE_ROWS; ++i) scales.of_rows[first_row + i] = own.of_rows[i];
          if (threadIdx.x % 32 == turn) scales.of_halves[half] = own.of_half;
          cursor.filled().arrive();
        }
        __syncwarp();
      }
    }
  });
}

// One warp's work: each column's scale and bias, while the tile is being summed.
DEVICE void load_columns(Shared& shared, const Problem& problem) {
  Cursor<1> cursor{shared.columns_ring};
  problem.for_each_tile([&](Place at) {
    cursor.await_emptied();
#pragma unroll 1
    for (int i = threadIdx.x % 32; i < 2 * HALF; i += 32) {
      const int row = min(at.weight_row(i / HALF) + i % HALF, problem.n - 1);
      const void* scales = i < HALF ? problem.weight_scales[0] : problem.weight_scales[1];
      if (SCALED == Scaling::by_row)
        reinterpret_cast<float*>(shared.column_scales)[i] = element_of<SCALE>(scales, row / problem.block_rows);
      if (problem.bias) reinterpret_cast<unsigned short*>(shared.biases)[i] = problem.bias[row];
    }
    cursor.filled().arrive();
    cursor.advance();
  });
}
