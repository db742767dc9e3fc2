// A few rows of x times up to three quantised weights, with an RMSNorm before, and a bias, a gate or a residual after.
// The launcher defines ACTIVATION, NORMED and the type of the norm's GAINS. A norm is for one token.
#include "activation.cuh"
#include "quantized_product.cuh"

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

// Every block does it for itself, as that is quicker than another launch.
class Norm {
  static constexpr int OWN_TERMS = (PIECES + 7) / 8;  // a lane takes every 32nd of its warp's
  struct alignas(Terms) Gains {
    GAINS::Bits each[2 * WORD_PAIRS];
  } gains[NORMED ? OWN_TERMS : 1];

 public:
  DEVICE Norm(const void* weight, int pieces) {
#pragma unroll
    for (int i = 0; i < NORMED * OWN_TERMS; ++i) {
      const int word = 4 * Multiplier::first_piece() + 32 * i + lane();
      gains[i] = static_cast<const Gains*>(weight)[min(word, 4 * pieces - 1)];
    }
  }

  DEVICE void load_x(Multiplier& multiplier, const Terms* x, int pieces, float eps, float offset) const {
    __shared__ float of_warps[WARPS];
    __shared__ Terms normed[WARPS][4 * PIECES];
    float squares = 0, values[CLUSTER][OWN_TERMS][2 * WORD_PAIRS];  // this block's columns come first
#pragma unroll
    for (int i = 0; i < CLUSTER * OWN_TERMS; ++i) {
      const int rank = (cluster_rank() + i / OWN_TERMS) % CLUSTER;
      const Terms terms = load_terms(x, pieces, i % OWN_TERMS * 32 + lane(), rank);
#pragma unroll
      for (int j = 0; j < WORD_PAIRS; ++j) {
        float* both = values[i / OWN_TERMS][i % OWN_TERMS] + 2 * j;
        Element::unpack(terms.pairs[j], both);
        squares += both[0] * both[0] + both[1] * both[1];
      }
    }
    of_warps[warp()] = sum_across<32>(squares);
    __syncthreads();
    squares = 0;
#pragma unroll
    for (int i = 0; i < WARPS; ++i) squares += of_warps[i];
    const float factor = rsqrtf(__fdividef(squares, 8 * WORD_PAIRS * pieces) + eps);
#pragma unroll
    for (int i = 0; i < OWN_TERMS; ++i) {
      Terms terms;
#pragma unroll
      for (int j = 0; j < 2 * WORD_PAIRS; ++j) values[0][i][j] *= factor * (GAINS::widen(gains[i].each[j]) + offset);
#pragma unroll
      for (int j = 0; j < WORD_PAIRS; ++j) terms.pairs[j] = Element::pack(values[0][i] + 2 * j);
      normed[warp()][32 * i + lane()] = terms;
    }
    __syncwarp();
    multiplier.load_x(1, [&](int, int word) { return normed[warp()][word]; });
  }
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

  const Norm norm(gains, pieces);  // first, or it would queue behind the tiles
  Multiplier multiplier(product.weights, 0, pieces, first_column, tiles, product.width);
  codebooks.fill(product.weights);
  if constexpr (Format::HAS_TABLE || NESTED) __syncthreads();
  await_inputs();

  const Addends early(product, multiplier.row_pair(threadIdx.x), tokens);  // most threads need no others
  if constexpr (NORMED)
    norm.load_x(multiplier, x, pieces, eps, offset);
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
