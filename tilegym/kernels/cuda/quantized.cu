// A few rows of x times up to three quantised weights, and then a bias, a gate or a residual.
// The launcher defines ACTIVATION.
#include "activation.cuh"
#include "quantized_inputs.cuh"

using Bits = Element::Bits;

struct Product {
  Weight weights[2];  // the second is up's
  const Bits *bias, *residual;
  Bits* out;
  i64 width;
};

struct Products {
  Product each[3];
};

struct Addends {
  static constexpr int RESULTS = GATED ? 1 : 2;  // from a pair of rows
  Bits biases[RESULTS] = {}, residuals[RESULTS] = {};

  DEVICE Addends(const Product& product, const RowPair& pair, int tokens) {
#pragma unroll
    for (int j = 0; j < RESULTS; ++j) {
      if (GATED || pair.token >= tokens || pair.column + j >= product.width) return;
      if (product.bias) biases[j] = __ldg(product.bias + pair.column + j);
      if (product.residual) residuals[j] = __ldcg(product.residual + pair.token * product.width + pair.column + j);
    }
  }
};

// x, the residuals and the results are dense. Each cluster takes `tiles` tiles of one product.
extern "C" __global__ void __cluster_dims__(CLUSTER) __launch_bounds__(THREADS, OCCUPANCY)
project(const __grid_constant__ Products products, const Terms* x, const void* gains, float eps, float offset,
        int tokens, int pieces, int tiles) {
  __shared__ Codebooks codebooks;
  let_next_kernel_start();
  int first_column = cluster_index() * tiles * TILE_COLUMNS, which = 0;
  for (const int columns = tiles * TILE_COLUMNS; first_column >= products.each[which].width; ++which)
    first_column -= (static_cast<int>(products.each[which].width) + columns - 1) / columns * columns;
  const Product& product = products.each[which];

  const Inputs inputs(gains, pieces);  // first, or it would queue behind the tiles
  Multiplier multiplier(product.weights, 0, pieces, first_column, tiles, product.width);
  codebooks.fill(product.weights);
  if constexpr (Format::HAS_TABLE || NESTED) __syncthreads();
  await_inputs();

  const Addends early(product, multiplier.row_pair(threadIdx.x), tokens);  // most threads need no others
  if constexpr (NORMED || ROUNDED)
    inputs.load_x(multiplier, x, pieces, eps, offset);
  else
    multiplier.load_x(tokens, [&](int token, int word) { return load_terms(x + 4 * pieces * token, pieces, word); });
  multiplier.run(codebooks);

#pragma unroll 1
  for (int i = threadIdx.x; multiplier.has(multiplier.row_pair(i)); i += THREADS) {
    const RowPair pair = multiplier.row_pair(i);
    const Addends addends = i < THREADS ? early : Addends(product, pair, tokens);
#pragma unroll
    for (int j = 0; j < Addends::RESULTS; ++j) {
      const float activated = ACTIVATION(multiplier.total(pair, j) + Element::widen(addends.biases[j]));
      const float result = activated * (GATED ? multiplier.total(pair, 1) : 1) + Element::widen(addends.residuals[j]);
      if (pair.token < tokens && pair.column + j < product.width)
        product.out[pair.token * product.width + pair.column + j] = twice(result);
    }
  }
}
