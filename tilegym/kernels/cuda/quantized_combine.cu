// The sum of each token's rows from `quantized_moe.cu`, by their routing weights. The launcher defines ID as the type
// of the experts' ids, and ROUTING as that of the weights.
#include "chain.cuh"
#include "pairs.cuh"

// The row of a choice with no expert was never written.
extern "C" __global__ void combine(const Element::Bits* rows, const ID* ids, const ROUTING::Bits* weights,
                                   Element::Bits* out, int top_k, int expert_count, int width) {
  let_next_kernel_start();
  const int blocks = (width + blockDim.x - 1) / blockDim.x, token = blockIdx.x / blocks;
  const int column = blockIdx.x % blocks * blockDim.x + threadIdx.x;
  await_inputs();
  if (column >= width) return;
  float sum = 0;
#pragma unroll 4
  for (int choice = token * top_k; choice < (token + 1) * top_k; ++choice) {
    const ID expert = __ldcg(ids + choice);
    const float weight = ROUTING::widen(__ldcg(weights + choice));
    const float term = weight * Element::widen(__ldcg(rows + i64{choice} * width + column));
    sum += expert >= 0 && expert < expert_count ? term : 0;
  }
  out[i64{token} * width + column] = twice(sum);
}
