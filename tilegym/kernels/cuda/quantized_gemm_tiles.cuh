// The tiles of a product of many rows with a quantised weight: their order, their place in shared memory, and the
// warpgroup that puts them there.
#pragma once
#define CLUSTER (SPLITS * SHARERS)
#include "cluster.cuh"
#include "quantized_runs.cuh"
#include "ring.cuh"
#include "wgmma_shared.cuh"

// Each of two warpgroups makes a panel of the result's columns. A step is one panel deep.
constexpr int ROWS = TILE_ROWS, COLUMNS = 2 * PANEL_COLUMNS, CONSUMER_WARPS = 8, PRODUCER_WARPS = 4;
constexpr int OWN_ROWS = ROWS / SPLITS;  // of a tile, that one block finishes
constexpr int BAND = 4 / SHARERS;        // rows of a cluster's tiles

struct Operands {
  SharedTile<ROWS, PANEL_COLUMNS> x;
  SharedTile<PANEL_COLUMNS, PANEL_COLUMNS> weight[2];  // its rows are the weight's rows, in both directions
};

using Results = SharedTile<OWN_ROWS, PANEL_COLUMNS>;
using Slot = PackedRuns[PRODUCER_WARPS];

// The operands get the room that is left beside three slots of codes, but at least three stages.
__host__ DEVICE constexpr int at_most(int most, int count) { return count < most ? count : most; }
constexpr int SHARED_BYTES = 227 * 1024, ROOM = SHARED_BYTES - 2048 - 2 * sizeof(Results);
constexpr int SPARE_STAGES = (ROOM - 3 * int{sizeof(Slot)}) / int{sizeof(Operands)} - 3;
constexpr int STAGES = 3 + (SPARE_STAGES > 0 ? at_most(2, SPARE_STAGES) : 0);
constexpr int SLOTS = at_most(6, (ROOM - STAGES * sizeof(Operands)) / sizeof(Slot));

struct Shared {
  union {
    Operands operands[STAGES];
    float4 partial_sums[SPLITS][OWN_ROWS / 8][32 * CONSUMER_WARPS];  // from each block, once the operands are spent
  };
  Results results[2];  // first the residual
  Slot slots[SLOTS];
  float nested_codebook[256];
  Ring<STAGES> ring;
  Barrier results_ready[2], sums_arrived;
};
static_assert(SLOTS > 0 && sizeof(Shared) <= SHARED_BYTES, "quantized_gemm.py asks for this much");

struct Place {
  int row, column;  // of a tile's first result
};

// A cluster's blocks take SHARERS tiles one below the other, and split each of them SPLITS ways.
DEVICE int own_sharer() { return cluster_rank() % SHARERS; }
DEVICE int own_split() { return cluster_rank() / SHARERS; }
DEVICE int rank_of(int split, int sharer) { return split * SHARERS + sharer; }

struct Problem {
  int m, n, depth;           // the result is [m, n]
  int first_tile, end_tile;  // of this launch; these count a cluster's tiles as one

  DEVICE int own_first_tile() const { return first_tile + cluster_index(); }
  static DEVICE int tile_stride() { return gridDim.x / CLUSTER; }
  DEVICE int first_step(int split) const { return (depth + PANEL_COLUMNS - 1) / PANEL_COLUMNS * split / SPLITS; }

  // Clusters go down a band of rows before moving right, so that those which run together share operands in the L2
  // cache.
  DEVICE Place place_of(u32 tile) const {
    const u32 rows = (m + SHARERS * ROWS - 1) / (SHARERS * ROWS), columns = (n + COLUMNS - 1) / COLUMNS;
    const u32 first = tile / (BAND * columns) * BAND, within = tile % (BAND * columns);
    const u32 height = min(BAND, rows - first);
    return {(int(first + within % height) * SHARERS + own_sharer()) * ROWS, int(within / height) * COLUMNS};
  }
};

// A block's way through the steps of all its tiles.
struct Walk {
  const Problem& problem;
  const int first_step = problem.first_step(own_split()), end_step = problem.first_step(own_split() + 1);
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

// Starts a copy to the same place in another block of the cluster, where the same barrier counts the bytes.
DEVICE void start_copy_to_block(u32 rank, const void* own, u32 bytes, Barrier& arrived) {
  asm volatile("{ .reg .b32 to, barrier; mapa.shared::cluster.u32 to, %0, %3; mapa.shared::cluster.u32 barrier, %2, %3; "
               "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [to], [%0], %1, [barrier]; }"
               ::"r"(shared_address(own)), "r"(bytes), "r"(shared_address(&arrived)), "r"(rank) : "memory");
}

// Puts a warp's 32 rows into a panel of each sharer.
DEVICE void deliver(const u32 (&pairs)[RUN / 2], uint4 (*rows)[8], Barrier& filled) {
#pragma unroll
  for (int i = 0; i < 8; ++i)
    rows[lane()][i ^ lane() % 8] = {pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3]};
  if (SHARERS > 1) publish_to_copy_engine();
  __syncwarp();
  if (SHARERS > 1 && is_elected()) {
#pragma unroll
    for (int i = 1; i < SHARERS; ++i)
      start_copy_to_block(rank_of(own_split(), (own_sharer() + i) % SHARERS), rows, 32 * sizeof(*rows), filled);
  }
}

// One warpgroup's work. The sharers take turns at the steps. In its block's turn, a thread unpacks a row of a panel.
DEVICE void produce(Shared& shared, const TensorMap& x, const Weight& weight, const Problem& problem, int warp) {
  const int panel = warp / 2, first_row = warp % 2 * 32;
  const int rows = TRANSPOSED ? problem.depth : problem.n, columns = TRANSPOSED ? problem.n : problem.depth;
  const RunReader reader(weight, rows, columns / (RUN / RUN_PIECES));
  Walk walk{problem}, ahead{problem};
  if (SHARERS > 1) ahead.advance(own_sharer());
  const auto start_next_runs = [&](int slot) {
    if (ahead.goes_on()) {
      const int term = ahead.step * PANEL_COLUMNS, result = ahead.at.column + panel * PANEL_COLUMNS;
      reader.start(shared.slots[slot][warp], first_row + (TRANSPOSED ? term : result), TRANSPOSED ? result : term);
      ahead.advance(SHARERS);
    }
    end_group_of_small_loads();
  };
#pragma unroll 1
  for (int slot = 0; slot < SLOTS; ++slot) start_next_runs(slot);
  if constexpr (NESTED) {
    const int i = 32 * warp + lane();
    const float both[2] = {__ldg(weight.nested_codebook + i), __ldg(weight.nested_codebook + i + 128)};
    shared.nested_codebook[i] = both[0], shared.nested_codebook[i + 128] = both[1];
    sync_warpgroup();
  }

  Cursor<STAGES> cursor{shared.ring};
  const auto claim_stage = [&](u32 bytes_on_their_way) {
    cursor.await_emptied();
    if (warp == 0 && is_elected()) {
      cursor.filled().arrive_expecting(bytes_on_their_way);
      start_load(&shared.operands[cursor.stage].x, x, {0, 0, walk.at.row, walk.step * PANEL_COLUMNS}, cursor.filled());
    }
  };
#pragma unroll 1
  for (u32 slot = 0, turn = 0; walk.goes_on(); walk.advance(1), cursor.advance(), ++turn) {
    if (turn % SHARERS != own_sharer()) {
      claim_stage(sizeof(Operands));
      if (lane() == 0) cursor.filled().arrive();
      continue;
    }
    if (ORDER == 0) claim_stage(sizeof(Operands::x));
    await_small_loads<SLOTS - 1>();
    __syncwarp();
    const Run run = reader.read(shared.slots[slot][warp], shared.nested_codebook);
    if (ORDER == 1) __syncwarp(), start_next_runs(slot);
    if (ORDER == 1 || ORDER == 3) claim_stage(sizeof(Operands::x));
    u32 pairs[RUN / 2];
    reader.unpack(run, pairs);
    if (ORDER == 2) pin(pairs), claim_stage(sizeof(Operands::x));
    deliver(pairs, shared.operands[cursor.stage].weight[panel].chunks[0] + first_row, cursor.filled());
    if (lane() == 0) cursor.filled().arrive();
    if (ORDER != 1) start_next_runs(slot);
    slot = slot + 1 < SLOTS ? slot + 1 : 0;
  }
}
