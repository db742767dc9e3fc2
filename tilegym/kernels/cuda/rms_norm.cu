// `residual + rms_norm(x)` for one row of DEPTH elements, between two products of a decoding step. A thread has a run.
#include "chain.cuh"
#include "pairs.cuh"
#include "runs.cuh"

extern "C" __global__ void rms_norm_add_row(const Bits* x, const Bits* residual, const Bits* gains, Bits* out,
                                            float eps, float offset) {
  __shared__ float squares[32];
  let_next_kernel_start();
  const int column = threadIdx.x * 8;
  const auto own_run = [&](const Bits* row) { return column < DEPTH ? Run::at(row + column) : Run{}; };
  const Run own_gains = own_run(gains);  // later it would queue behind the next product's weights

  await_inputs();
  WideRun values = own_run(x), sums = own_run(residual);
  const float own_squares = sum_across<32>(values.apply_gains(own_gains, offset));
  if (lane() == 0) squares[warp()] = own_squares;
  __syncthreads();
  const float scale = rsqrtf(sum_across<32>(lane() * 256 < DEPTH ? squares[lane()] : 0) * (1.0f / DEPTH) + eps);
#pragma unroll
  for (int i = 0; i < 8; ++i) sums.values[i] += values.values[i] * scale;
  if (column < DEPTH) sums.narrowed().store(out + column);
}
