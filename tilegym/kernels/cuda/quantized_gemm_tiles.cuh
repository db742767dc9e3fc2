// The tiles of a product of many rows with a quantised weight: their order, their place in shared memory, and the
// warpgroup that puts them there.
#pragma once
#define CLUSTER (SPLITS * SHARERS)
#include "cluster.cuh"
#include "quantized_runs.cuh"
#include "ring.cuh"
#include "wgmma_shared.cuh"

// Each of two warpgroups makes a panel of the result's columns. A step is one panel deep.
constexpr int ROWS = TILE_ROWS, COLUMNS = 2 * PANEL_COLUMNS, CONSUMER_WARPS = 8, TEAM_WARPS = 4;
constexpr int OWN_ROWS = ROWS / SPLITS;  // of a tile, that one block finishes
constexpr int BAND = 4;                  // rows of tiles

struct Operands {
  SharedTile<ROWS, PANEL_COLUMNS> x;
  SharedTile<PANEL_COLUMNS, PANEL_COLUMNS> weight[2];  // its rows are the weight's rows, in both directions
};

using Results = SharedTile<OWN_ROWS, PANEL_COLUMNS>;
using Slot = PackedRuns[TEAMS * TEAM_WARPS];

// The operands get the room that is left beside three slots of codes, but at least three stages.
__host__ DEVICE constexpr int at_most(int most, int count) { return count < most ? count : most; }
constexpr int SHARED_BYTES = 227 * 1024, ROOM = SHARED_BYTES - 2048 - 2 * sizeof(Results);
constexpr int SPARE_STAGES = (ROOM - (TEAMS > 1 ? 1 : 3) * int{sizeof(Slot)}) / int{sizeof(Operands)} - 3;
constexpr int STAGES = 3 + (SPARE_STAGES > 0 ? at_most(2, SPARE_STAGES) : 0);
constexpr int SLOTS = at_most(6 / TEAMS, (ROOM - STAGES * sizeof(Operands)) / sizeof(Slot));

struct Shared {
  union {
    Operands operands[STAGES];
    float4 partial_sums[SPLITS][OWN_ROWS / 8][32 * CONSUMER_WARPS];  // from each block, once the operands are spent
  };
  Results results[2];  // first the residual
  Slot slots[SLOTS];
  float nested_codebook[256];
  Ring<STAGES> ring;
  Barrier results_ready[2];
};
static_assert(SLOTS > 0 && sizeof(Shared) <= SHARED_BYTES, "quantized_gemm.py asks for this much");

struct Place {
  int row, column;  // of a tile's first result
};

struct Problem {
  int m, n, depth;           // the result is [m, n]
  int first_tile, end_tile;  // of this launch

  DEVICE int own_first_tile() const { return first_tile + blockIdx.x / SPLITS; }
  static DEVICE int tile_stride() { return gridDim.x / SPLITS; }

  // The blocks that split a tile take equal shares of its steps.
  static DEVICE int split() { return blockIdx.x % SPLITS; }
  DEVICE int first_step(int split) const { return (depth + PANEL_COLUMNS - 1) / PANEL_COLUMNS * split / SPLITS; }

  // Tiles come in pairs, side by side. Those go down a band of rows before moving right, so that the blocks which run
  // together share operands in the L2 cache.
  DEVICE Place place_of(u32 tile) const {
    const u32 rows = (m + ROWS - 1) / ROWS, columns = (n + 2 * COLUMNS - 1) / (2 * COLUMNS);
    const u32 first = tile / 2 / (BAND * columns) * BAND, within = tile / 2 % (BAND * columns);
    const u32 height = min(BAND, rows - first);
    return {int(first + within % height) * ROWS, int(within / height * 2 + tile % 2) * COLUMNS};
  }
};

// A block's way through the steps of all its tiles.
struct Walk {
  const Problem& problem;
  const int first_step = problem.first_step(Problem::split()), end_step = problem.first_step(Problem::split() + 1);
  int tile = problem.own_first_tile(), step = first_step;
  Place at = problem.place_of(tile);

  DEVICE bool goes_on() const { return tile < problem.end_tile; }
  DEVICE void advance(int steps) {
    if ((step += steps) < end_step) return;
#pragma unroll 1
    for (; step >= end_step; step -= end_step - first_step) tile += Problem::tile_stride();
    if (goes_on()) at = problem.place_of(tile);
  }
};

DEVICE void start_loading_x(Operands& operands, const TensorMap& x, const Walk& walk, Barrier& filled) {
  const int row = SHARERS > 1 ? cluster_rank() * (ROWS / SHARERS) : 0;
  const Corner at{0, 0, walk.at.row + row, walk.step * PANEL_COLUMNS};
  filled.arrive_expecting(sizeof(operands.x));
  if constexpr (SHARERS > 1) start_multicast<SHARERS>(operands.x.chunks[0][row], x, at, filled);
  else start_load(&operands.x, x, at, filled);
}

// One warpgroup's work. In each step, a thread unpacks one row of one panel.
DEVICE void produce(Shared& shared, const TensorMap& x, const Weight& weight, const Problem& problem, int warp) {
  const int team = warp / TEAM_WARPS, panel = warp / 2 % 2, first_row = warp % 2 * 32, own_row = first_row + lane();
  const int rows = TRANSPOSED ? problem.depth : problem.n, columns = TRANSPOSED ? problem.n : problem.depth;
  const RunReader reader(weight, rows, columns / (RUN / RUN_PIECES));
  Walk walk{problem};
  if (TEAMS > 1) walk.advance(team);
  Walk ahead = walk;
  const auto start_next_runs = [&](int slot) {
    if (ahead.goes_on()) {
      const int term = ahead.step * PANEL_COLUMNS, result = ahead.at.column + panel * PANEL_COLUMNS;
      reader.start(shared.slots[slot][warp], first_row + (TRANSPOSED ? term : result), TRANSPOSED ? result : term);
      ahead.advance(TEAMS);
    }
    end_group_of_small_loads();
  };
#pragma unroll 1
  for (int slot = 0; slot < SLOTS; ++slot) start_next_runs(slot);
  if constexpr (NESTED) {
#pragma unroll
    for (int i = 0; i < 256; i += 128 * TEAMS)
      shared.nested_codebook[i + 32 * warp + lane()] = __ldg(weight.nested_codebook + i + 32 * warp + lane());
    sync_threads<128 * TEAMS>(3);
  }

  Cursor<STAGES> cursor{shared.ring, u32(TEAMS > 1 ? team : 0)};
#pragma unroll 1
  for (int slot = 0; walk.goes_on(); walk.advance(TEAMS), slot = slot + 1 < SLOTS ? slot + 1 : 0) {
    Operands& operands = shared.operands[cursor.stage];
    u32 pairs[RUN / 2];
    const auto claim = [&] {
      cursor.await_emptied();
      if (warp % TEAM_WARPS == 0 && is_elected()) start_loading_x(operands, x, walk, cursor.filled());
    };
    if (!EARLY) claim();
    await_small_loads<SLOTS - 1>();
    __syncwarp();
    reader.unpack(shared.slots[slot][warp], shared.nested_codebook, pairs);
    if (REFILL) __syncwarp(), start_next_runs(slot);
    if (EARLY) pin(pairs), claim();
#pragma unroll
    for (int i = 0; i < 8; ++i)
      operands.weight[panel].chunks[0][own_row][i ^ own_row % 8] = {pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2],
                                                                    pairs[4 * i + 3]};
    if (FENCE == 0) publish_to_copy_engine();  // and so to the tensor cores
    __syncwarp();
    if (lane() == 0) cursor.filled().arrive();
    if (!REFILL) start_next_runs(slot);
    for (int i = 0; i < TEAMS; ++i) cursor.advance();
  }
}
