// The experts of a single token, from its router's logits on, as two products like that of `gemm_one_row.cu`.
// Each warp of both finds the best experts for itself, which is quicker than a launch that would do it once.
// The inner row has INNER values for each of the TOP_K experts, and then SHARED for the one that every token takes.
#include "activation.cuh"
#include "row_stream.cuh"

// Lane i holds the i-th best expert, and its weight.
struct Choice {
  int expert;
  float weight;

  // A key has a logit's bits, turned so that they sort as an integer, above what makes the first of equals win.
  DEVICE Choice(const Bits* logits) {
    constexpr int OWN = (EXPERTS + 31) / 32;
    u32 keys[OWN], chosen = 0;
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      const int candidate = i * 32 + lane();
      const u32 bits = candidate < EXPERTS ? logits[candidate] : 0;
      keys[i] = candidate < EXPERTS ? (bits ^ (bits > 0x8000 ? 0xffff : ~bits & 0x8000)) << 16 | 0xffff - candidate : 0;
    }
    u32 best = 0xffffffff;
#pragma unroll
    for (int round = 0; round < TOP_K; ++round) {
      u32 own = 0;
#pragma unroll
      for (int i = 0; i < OWN; ++i) own = max(own, round == 0 || keys[i] < best ? keys[i] : 0);
      best = __reduce_max_sync(WHOLE_WARP, own);
      if (lane() == round) chosen = best;
    }
    expert = 0xffff - (chosen & 0xffff);

    const float peak = logit_of(__shfl_sync(WHOLE_WARP, chosen, 0));
    const auto share = [&](u32 key) { return key ? fast_exp2((logit_of(key) - peak) * LOG2_E) : 0; };
    float total = NORMALIZE ? share(chosen) : 0;
#pragma unroll
    for (int i = 0; i < OWN * !NORMALIZE; ++i) total += share(keys[i]);
    weight = share(chosen) / sum_across<32>(total);
  }

  static DEVICE float logit_of(u32 key) { return widen(key >> 16 ^ (key >> 31 ? 0x8000 : 0xffff)); }
};

#ifdef ACTIVATION
// The norm, gate and up. An expert's rows of `w1` are its gate's and then its up's.
extern "C" __global__ void __launch_bounds__(WARPS * 32)
    experts_gate(const Bits* w1, const Bits* shared_gate, const Bits* shared_up, const Bits* x, const Bits* gains,
                 const Bits* logits, Bits* inner, float eps, float offset, int stages) {
  constexpr int ROUTED = TOP_K * INNER;
  __shared__ float squares[TEAM];
  const Share share(ROUTED + SHARED);
  const int column = own_warp() % TEAM * WIDTH, width = min(WIDTH, HIDDEN - column);
  Piece own_gains, own_x;
  own_gains.load(gains + column, width);

  int experts;
  const auto locate = [&](u32 row) {
    const u32 result = share.first + row / 2, is_up = row % 2;
    const u32 expert = __shfl_sync(WHOLE_WARP, experts, result / INNER);
    if (SHARED && result >= ROUTED) return (is_up ? shared_up : shared_gate) + column + (result - ROUTED) * HIDDEN;
    return w1 + column + u64{(expert * 2 + is_up) * INNER + result % INNER} * HIDDEN;
  };
  RowStream rows(locate, share.count * 2, width, stages);
  // Memory has nothing else to do until the experts are known.
  for (int row = blockIdx.x * WARPS + own_warp(); row < 2 * SHARED; row += gridDim.x * WARPS)
    if (is_elected()) start_prefetch((row % 2 ? shared_up : shared_gate) + row / 2 * HIDDEN, HIDDEN * 2);

  await_inputs();  // before the next kernel may start, so that it can read the logits at once
  own_x.load(x + column, width);
  experts = Choice(logits).expert;
  rows.start();
  float factor;
  const float sum = own_x.apply_gains(own_gains, offset, factor);
  if (warp() < TEAM && lane() == 0) squares[warp()] = sum;
  rows.multiply(own_x, factor);

  if (threadIdx.x >= share.count) return;
  const float scale = rsqrtf(team_sum(squares) * (1.0f / HIDDEN) + eps), *parts = rows.parts + threadIdx.x * 2 * TEAM;
  inner[share.first + threadIdx.x] = narrow(ACTIVATION(team_sum(parts) * scale) * team_sum(parts + TEAM) * scale);
}

#else
// Down, the experts' weighted sum, and the residual. A team has PIECES warps for each expert, and the rest for the
// shared one. With two ROUTERS, that one's logit follows the others'.
extern "C" __global__ void __launch_bounds__(WARPS * 32)
    experts_down(const Bits* w2, const Bits* shared_down, const Bits* inner, const Bits* logits, const Bits* x,
                 Bits* out, int stages) {
  constexpr int PIECES = (INNER + WIDTH - 1) / WIDTH;
  const Share share(HIDDEN);
  const int member = own_warp() % TEAM, rank = min(member / PIECES, TOP_K);
  const bool is_shared = rank == TOP_K;
  const int depth = is_shared ? SHARED : INNER, column = (member - rank * PIECES) * WIDTH;
  const Choice choice(logits);
  const u64 expert = __shfl_sync(WHOLE_WARP, choice.expert, rank);
  float weight = __shfl_sync(WHOLE_WARP, choice.weight, rank);
  if (is_shared) weight = ROUTERS == 2 ? sigmoid(widen(logits[EXPERTS])) : 1;

  const Bits* first = (is_shared ? shared_down : w2 + expert * HIDDEN * INNER) + share.first * depth + column;
  RowStream rows([&](u32 row) { return first + row * depth; }, share.count, min(WIDTH, depth - column), stages);
  rows.start();

  await_inputs();
  Piece own_inner;
  own_inner.load(inner + rank * INNER + column, rows.width);
  const bool has_result = threadIdx.x < share.count;
  const Bits residual = has_result ? x[share.first + threadIdx.x] : 0;
  rows.multiply(own_inner, weight);
  if (has_result) out[share.first + threadIdx.x] = narrow(team_sum(rows.parts + threadIdx.x * TEAM) + widen(residual));
}
#endif
