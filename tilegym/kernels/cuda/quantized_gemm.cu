// Many rows times a quantised weight that is never unpacked in global memory: `x @ weight.T`, or if TRANSPOSED
// `x @ weight`, and then a bias and a residual. The launcher also defines TILE_ROWS and SPLITS.
//
// A block stays on its multiprocessor, and makes tiles of ROWS x 128. One warpgroup unpacks the weight into shared
// memory, laid out as the copy engine would have put it, and two multiply. Tiles are tall, so that an unpacked value
// serves many rows. Only the right operand of `wgmma` can be that long, so the weight is the left one, and the sums are
// the result's transpose. The two directions differ only in which way the tensor cores read the weight's panel.
//
// Where tiles are too few for the multiprocessors, a cluster of SPLITS blocks makes one tile. Each sums a share of the
// terms. Then each collects some of the rows from all the others, adds them up in a fixed order, and finishes them.
//
// A gated product is two launches. The second is GATED: it reads the first one's result in the residual's place, and
// multiplies by its ACTIVATION.
#include "activation.cuh"
#include "quantized_gemm_tiles.cuh"

constexpr int AT_ONCE = TEAMS > 1 && ROWS == 256 ? 128 : ROWS;
using Sums = float[ROWS / 2];

struct Addends {
  const TensorMap& residual;
  const Element::Bits* bias;  // or null
  bool has_residual;
};

DEVICE void start_step(Sums& sums, const Operands& operands, int panel, bool accumulates) {
  const u64 weight = operands.weight[panel].descriptor(0, 0, 0), x = operands.x.descriptor(0, 0, 0);
  open_product();
#pragma unroll
  for (int i = 0; i < PANEL_COLUMNS / DEPTH; ++i)  // descriptors count chunks of 8 elements, 8 to a row
#pragma unroll
    for (int row = 0; row < ROWS; row += AT_ONCE)
      wgmma_from_shared<TRANSPOSED>(reinterpret_cast<float (&)[AT_ONCE / 2]>(sums[row / 2]),
                                    weight + i * (TRANSPOSED ? DEPTH * 8 : DEPTH / 8), x + row * 8 + i * DEPTH / 8,
                                    accumulates || i > 0);
  close_product();
}

DEVICE void release(Ring<STAGES>& ring, u32 stage) {
  if constexpr (SHARERS > 1) {
    if (lane() < SHARERS) ring.emptied[stage].arrive_in_block(lane());
  } else if (lane() == 0) {
    ring.emptied[stage].arrive();
  }
}

// A step is started before the one ahead of it is awaited, so the tensor cores always have work.
template <class Work>
DEVICE void sum_steps(Sums& sums, Shared& shared, Cursor<STAGES>& cursor, int steps, int panel, Work halfway) {
  u32 previous = 0;
  pin(sums);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, previous = cursor.stage, cursor.advance()) {
    cursor.await_filled();
    if (FENCE == 1) publish_to_copy_engine();
    start_step(sums, shared.operands[cursor.stage], panel, step > 0);
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
    if (step > 0) release(shared.ring, previous);
    if (step == steps / 2) halfway();
  }
  await_product<0>(sums);
  release(shared.ring, previous);
}

// Afterwards a thread's first sums are the totals of the block's own rows.
DEVICE void add_across_cluster(Sums& sums, Shared& shared) {
  constexpr int FOURS = OWN_ROWS / 8;
  cluster_arrive_relaxed();  // all operands are spent
  cluster_wait();
#pragma unroll
  for (int owner = 0; owner < SPLITS; ++owner) {
    auto& room = in_block(owner, &shared)->partial_sums[cluster_rank()];
#pragma unroll
    for (int i = 0; i < FOURS; ++i) {
      const float* four = sums + 4 * (owner * FOURS + i);
      room[i][threadIdx.x] = {four[0], four[1], four[2], four[3]};
    }
  }
  cluster_arrive();
  cluster_wait();
#pragma unroll
  for (int i = 0; i < FOURS; ++i) {
    float4 total = shared.partial_sums[0][i][threadIdx.x];
#pragma unroll
    for (int split = 1; split < SPLITS; ++split) {
      const float4 part = shared.partial_sums[split][i][threadIdx.x];
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    sums[4 * i] = total.x, sums[4 * i + 1] = total.y, sums[4 * i + 2] = total.z, sums[4 * i + 3] = total.w;
  }
}

template <bool HAS_RESIDUAL>
DEVICE void write_results(const Sums& sums, const float (&biases)[2], Results& results) {
#pragma unroll
  for (int row = 0; row < OWN_ROWS; row += 16) {
    u32 words[4];
    if (HAS_RESIDUAL) read_transposed(transposed_address(results, row), words);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float pair[2] = {sums[row / 2 + 2 * i] + biases[i % 2], sums[row / 2 + 2 * i + 1] + biases[i % 2]};
      if (HAS_RESIDUAL) {
        float residual[2];
        Element::unpack(words[i], residual);
        for (int j = 0; j < 2; ++j) pair[j] = GATED ? pair[j] * ACTIVATION(residual[j]) : pair[j] + residual[j];
      }
      words[i] = Element::pack(pair);
    }
    write_transposed(transposed_address(results, row), words);
  }
}

// The results have room of their own. They leave it during the next tile's first half, and its residual comes in during
// the second.
DEVICE void consume(Shared& shared, const TensorMap& out, const Addends& addends, const Problem& problem, int warp) {
  const int panel = warp / 4, steps = problem.first_step(Problem::split() + 1) - problem.first_step(Problem::split());
  Results& results = shared.results[panel];
  Barrier& ready = shared.results_ready[panel];
  Cursor<STAGES> cursor{shared.ring};
  Sums sums = {};
  u32 parity = 0;
#pragma unroll 1
  for (int tile = problem.own_first_tile(); tile < problem.end_tile; tile += Problem::tile_stride(), parity ^= 1) {
    const Place at = problem.place_of(tile);
    const Corner corner{0, 0, at.row + Problem::split() * OWN_ROWS, at.column + panel * PANEL_COLUMNS};
    u32 bias_bits[2] = {};
    if (addends.bias)
      for (int i = 0; i < 2; ++i)
        bias_bits[i] = addends.bias[min(corner.feature + warp % 4 * 16 + 8 * i + lane() / 4, problem.n - 1)];
    sum_steps(sums, shared, cursor, steps, panel, [&] {
      if (warp % 4 == 0 && is_elected()) {
        await_stores();
        ready.arrive_expecting(addends.has_residual ? sizeof(results) : 0);
        if (addends.has_residual) start_load(&results, addends.residual, corner, ready);
      }
      __syncwarp();
    });
    if constexpr (SPLITS > 1) add_across_cluster(sums, shared);

    const float biases[2] = {Element::widen(bias_bits[0]), Element::widen(bias_bits[1])};
    ready.wait(parity);
    if (GATED || addends.has_residual) write_results<true>(sums, biases, results);
    else write_results<false>(sums, biases, results);
    publish_to_copy_engine();
    sync_threads<128>(1 + panel);
    if (warp % 4 == 0 && is_elected()) start_store(out, corner, &results);
    __syncwarp();
    if (SPLITS > 1) break;
  }
  await_stores();
}

// `out` may be the residual itself. With SPLITS, there is a cluster for each tile, and a step for each of its blocks.
extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(32 * (CONSUMER_WARPS + TEAMS * TEAM_WARPS), 1)
quantized_gemm(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap residual,
               const __grid_constant__ TensorMap out, const __grid_constant__ Weight weight, const Element::Bits* bias,
               int has_residual, int m, int n, int depth, int first_tile, int end_tile) {
  extern __shared__ Shared room[];
  Shared& shared = room[0];
  const Problem problem{m, n, depth, first_tile, end_tile};
  if (threadIdx.x == 0) {
    shared.ring.init(SHARERS * CONSUMER_WARPS, 1 + TEAM_WARPS);  // the copy engine is a writer too
    for (Barrier& ready : shared.results_ready) ready.init(1);
    publish_to_copy_engine();
  }
  if constexpr (SHARERS > 1) cluster_arrive(), cluster_wait();
  else __syncthreads();

  const int warp = uniform(threadIdx.x / 32);
  if (warp < CONSUMER_WARPS) {
    if (TEAMS > 1) asm volatile("setmaxnreg.inc.sync.aligned.u32 160;");
    consume(shared, out, {residual, bias, has_residual != 0}, problem, warp);
  } else {
    if (TEAMS > 1) asm volatile("setmaxnreg.dec.sync.aligned.u32 96;");
    produce(shared, x, weight, problem, warp - CONSUMER_WARPS);
    for (int barrier = 0; SPLITS > 1 && barrier < 2; ++barrier) {  // those of `add_across_cluster`
      cluster_arrive();
      cluster_wait();
    }
  }
  if constexpr (SHARERS > 1) cluster_arrive_relaxed(), cluster_wait();
}
