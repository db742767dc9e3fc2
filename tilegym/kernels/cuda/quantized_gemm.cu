// Many rows times a quantised weight that is never unpacked in global memory: `x @ weight.T`, or if TRANSPOSED
// `x @ weight`, and then a bias and a residual. The launcher also defines TILE_ROWS, SHARERS and SPLITS.
//
// A block stays on its multiprocessor, and makes tiles of ROWS x 128. One warpgroup unpacks the weight into shared
// memory, laid out as the copy engine would have put it, and two multiply. Tiles are tall, so that an unpacked value
// serves many rows. Only the right operand of `wgmma` can be that long, so the weight is the left one, and the sums are
// the result's transpose. The two directions differ only in which way the tensor cores read the weight's panel.
//
// Unpacking a step takes longer than multiplying it. So SHARERS blocks of a cluster, whose tiles lie one below the
// other, take turns at it, and copy what they unpack into each other's shared memory.
//
// Where tiles are too few for the multiprocessors, SPLITS blocks of a cluster make one tile. Each sums a share of the
// terms. Then each collects some of the rows from all the others, adds them up in a fixed order, and finishes them.
//
// A gated product is two launches. The second is GATED: it reads the first one's result in the residual's place, and
// multiplies by its ACTIVATION.
#include "activation.cuh"
#include "quantized_gemm_tiles.cuh"

using Sums = float[ROWS / 2];

struct Addends {
  const TensorMap& residual;
  const Element::Bits* bias;  // or null
  bool has_residual;
};

// A warpgroup's operands, for the tensor cores. Descriptors count chunks of 8 elements, and a row has 8 of those.
struct Descriptors {
  u64 high;
  u32 weight, x;

  DEVICE Descriptors(const Operands& first, int panel)
      : high(first.x.descriptor(0, 0, 0) >> 32 << 32),
        weight(uniform(first.weight[panel].descriptor(0, 0, 0))),
        x(uniform(first.x.descriptor(0, 0, 0))) {}
};

DEVICE void start_step(Sums& sums, const Descriptors& at, u32 stage, bool accumulates) {
  const u32 to_stage = stage * u32{sizeof(Operands) / 16};
  open_product();
#pragma unroll
  for (int term = 0; term < PANEL_COLUMNS; term += DEPTH)
    wgmma_from_shared<TRANSPOSED>(sums, at.high | at.weight + to_stage + (TRANSPOSED ? term * 8 : term / 8),
                                  at.high | at.x + to_stage + term / 8, accumulates || term > 0);
  close_product();
}

// Each sharer writes to all, so it has to hear from all their warps.
DEVICE void release(Ring<STAGES>& ring, u32 stage) {
  if (lane() >= SHARERS) return;
  if (SHARERS > 1) ring.emptied[stage].arrive_in_block(rank_of(own_split(), lane()));
  else ring.emptied[stage].arrive();
}

// A step is started before the one ahead of it is awaited, so the tensor cores always have work.
template <class Work>
DEVICE void sum_steps(Sums& sums, Shared& shared, Cursor<STAGES>& cursor, int steps, int panel, Work halfway) {
  const Descriptors at(shared.operands[0], panel);
  u32 previous = 0;
  pin(sums);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, previous = cursor.stage, cursor.advance()) {
    cursor.await_filled();
    // The tensor cores read as the copy engine does. A producer that copies nothing leaves this fence to warps that
    // have time for it.
    if (SHARERS == 1) publish_to_copy_engine();
    start_step(sums, at, cursor.stage, step > 0);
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
  if (EXCHANGE == 1 && threadIdx.x == 0) shared.sums_arrived.arrive_expecting(sizeof(shared.partial_sums));
  cluster_arrive_relaxed();  // all operands are spent
  cluster_wait();
#pragma unroll
  for (int owner = 0; owner < SPLITS; ++owner) {
    const u32 rank = rank_of(owner, own_sharer());
    u32 to, barrier;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(to) : "r"(shared_address(&shared.partial_sums[own_split()][0][threadIdx.x])), "r"(rank));
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(barrier) : "r"(shared_address(&shared.sums_arrived)), "r"(rank));
    auto& room = EXCHANGE == 2 ? shared.partial_sums[owner] : in_block(rank, &shared)->partial_sums[own_split()];
#pragma unroll
    for (int i = 0; i < FOURS; ++i) {
      const float* four = sums + 4 * (owner * FOURS + i);
      if (EXCHANGE == 1)
        asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
                     ::"r"(to + i * u32{sizeof(room[0])}), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]), "r"(barrier) : "memory");
      else if (EXCHANGE == 3 && owner == own_split()) shared.partial_sums[owner][i][threadIdx.x] = {four[0], four[1], four[2], four[3]};
      else room[i][threadIdx.x] = {four[0], four[1], four[2], four[3]};
    }
  }
  if (EXCHANGE == 1) shared.sums_arrived.wait(0);
  else cluster_arrive(), cluster_wait();
#pragma unroll
  for (int split = 0; split < SPLITS; ++split) {
    const auto& room = EXCHANGE == 2 ? in_block(rank_of(split, own_sharer()), &shared)->partial_sums[own_split()] : shared.partial_sums[split];
#pragma unroll
    for (int i = 0; i < FOURS; ++i) {
      const float4 part = room[i][threadIdx.x];
      const float four[4] = {part.x, part.y, part.z, part.w};
      for (int j = 0; j < 4; ++j) sums[4 * i + j] = split ? sums[4 * i + j] + four[j] : four[j];
    }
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
  const int panel = warp / 4, steps = problem.first_step(own_split() + 1) - problem.first_step(own_split());
  Results& results = shared.results[panel];
  Barrier& ready = shared.results_ready[panel];
  Cursor<STAGES> cursor{shared.ring};
  Sums sums = {};
  u32 parity = 0;
#pragma unroll 1
  for (int tile = problem.own_first_tile(); tile < problem.end_tile; tile += Problem::tile_stride(), parity ^= 1) {
    const Place at = problem.place_of(tile);
    const Corner corner{0, 0, at.row + own_split() * OWN_ROWS, at.column + panel * PANEL_COLUMNS};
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
    sync_warpgroup();
    if (warp % 4 == 0 && is_elected()) start_store(out, corner, &results);
    __syncwarp();
    if (SPLITS > 1) break;
  }
  await_stores();
}

// `out` may be the residual itself. With SPLITS, there is a cluster for each tile, and a step for each of its blocks.
extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(32 * (CONSUMER_WARPS + PRODUCER_WARPS), 1)
quantized_gemm(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap residual,
               const __grid_constant__ TensorMap out, const __grid_constant__ Weight weight, const Element::Bits* bias,
               int has_residual, int m, int n, int depth, int first_tile, int end_tile) {
  extern __shared__ Shared room[];
  Shared& shared = room[0];
  const Problem problem{m, n, depth, first_tile, end_tile};
  if (threadIdx.x == 0) {
    shared.ring.init(SHARERS * CONSUMER_WARPS, 1 + PRODUCER_WARPS);  // the copy engine is a writer too
    for (Barrier& ready : shared.results_ready) ready.init(1);
    shared.sums_arrived.init(1);
    publish_to_copy_engine();
  }
  if constexpr (SHARERS > 1) cluster_arrive(), cluster_wait();
  else __syncthreads();

  const int warp = uniform(threadIdx.x / 32);
  if (warp < CONSUMER_WARPS) {
    consume(shared, out, {residual, bias, has_residual != 0}, problem, warp);
  } else {
    produce(shared, x, weight, problem, warp - CONSUMER_WARPS);
    for (int barrier = 0; SPLITS > 1 && barrier < (EXCHANGE == 1 ? 1 : 2); ++barrier) {  // those of `add_across_cluster`
      cluster_arrive_relaxed();
      cluster_wait();
    }
  }
  // A block must not end while another may still arrive at its barriers.
  if constexpr (SHARERS > 1 || (SPLITS > 1 && EXCHANGE == 2)) cluster_arrive_relaxed(), cluster_wait();
}
