// Routed experts with quantised weights, for few tokens. A *choice* is one of a token's experts, and has a row in the
// result. The kernel runs for gate and up, and then for down.
// The launcher defines ACTIVATION, MAX_CHOICES, and ID as the type of the experts' ids.
#include "activation.cuh"
#include "quantized_product.cuh"

struct Layer {
  Weight weights[2];  // the second is up's, as is the second bias
  const Element::Bits* biases[2];
  Strides of_biases;
  Element::Bits* out;
  i64 width;
};

struct Gate {
  float limit, alpha, up_offset;

  // Not by `fminf`, which would hide a NaN.
  DEVICE float apply(float gate, float up) const {
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
    return (alpha == 1 ? ACTIVATION(gate) : gate * sigmoid(alpha * gate)) * (up + up_offset);
  }
};

// An expert's choices, in order. Each block finds its own, which saves a launch that sorts them.
struct Choices {
  u32 matches[MAX_CHOICES / 32];  // a bit for each choice
  u16 list[MAX_CHOICES];

  // Returns how many there are.
  DEVICE int find(const ID* ids, int total, int expert) {
    const int words = (total + 31) / 32;
#pragma unroll 4
    for (int word = warp(); word < words; word += WARPS) {
      const int choice = 32 * word + lane();
      matches[word] = __ballot_sync(WHOLE_WARP, choice < total && __ldcg(ids + choice) == expert);
    }
    __syncthreads();
    int found = 0;
    for (int word = 0; word < words; found += __popc(matches[word++]))
      if (word % WARPS == warp() && matches[word] >> lane() & 1)
        list[found + __popc(matches[word] & (1u << lane()) - 1)] = 32 * word + lane();
    __syncthreads();
    return found;
  }
};

struct Biases {
  Element::Bits of_rows[2] = {};

  DEVICE Biases(const Layer& layer, int expert, const RowPair& pair) {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const i64 column = min(i64{pair.column + (GATED ? 0 : j)}, layer.width - 1);
      if (const Element::Bits* bias = layer.biases[GATED * j])
        of_rows[j] = __ldg(bias + expert * layer.of_biases.expert + column * layer.of_biases.row);
    }
  }
};

// With TOKENS at 1 there are clusters for each choice, and otherwise for each expert. Each takes `tiles` tiles.
// A choice's input is row `choice / choices_per_row` of x.
extern "C" __global__ void __cluster_dims__(CLUSTER) __launch_bounds__(THREADS, OCCUPANCY)
experts(const __grid_constant__ Layer layer, const Terms* x, const ID* ids, float limit, float alpha, float up_offset,
        int total, int choices_per_row, int expert_count, int pieces, int tiles) {
  __shared__ Codebooks codebooks;
  __shared__ Choices choices;
  const int width = layer.width, columns = tiles * TILE_COLUMNS, clusters = (width + columns - 1) / columns;
  const int task = cluster_index() / clusters, first_column = cluster_index() % clusters * columns;
  const Gate gate{limit, alpha, up_offset};
  codebooks.fill(layer.weights);
  __syncthreads();
  if (GATED) await_inputs();
  let_next_kernel_start();  // only once the ids exist, so down can read them and ask for tiles before its own wait

  const ID expert = TOKENS == 1 ? __ldcg(ids + task) : task;
  if (expert < 0 || expert >= expert_count) return;
  const int count = TOKENS == 1 ? 1 : choices.find(ids, total, expert);
  for (int first = 0; first < count; first += TOKENS) {
    const int tokens = min(count - first, TOKENS);
    const auto choice_of = [&](int token) -> int { return TOKENS == 1 ? task : choices.list[first + token]; };

    Multiplier multiplier(layer.weights, expert, pieces, first_column, tiles, width);
    const Biases early(layer, expert, multiplier.row_pair(threadIdx.x));  // most threads need no others
    if (!GATED) await_inputs();
    multiplier.load_x(tokens, [&](int token, int word) {
      return load_terms(x + 4 * pieces * (choice_of(token) / choices_per_row), pieces, word);
    });
    multiplier.run(codebooks);
#pragma unroll 1
    for (int i = threadIdx.x; multiplier.has(multiplier.row_pair(i)); i += THREADS) {
      const RowPair pair = multiplier.row_pair(i);
      if (pair.token >= tokens || pair.column >= width) continue;
      const Biases biases = i < THREADS ? early : Biases(layer, expert, pair);
      const float upper = multiplier.total(pair, 0) + Element::widen(biases.of_rows[0]);
      const float lower = multiplier.total(pair, 1) + Element::widen(biases.of_rows[1]);
      Element::Bits* out = layer.out + i64{choice_of(pair.token)} * width + pair.column;
      out[0] = twice(GATED ? gate.apply(upper, lower) : upper);
      if (!GATED && pair.column + 1 < width) out[1] = twice(lower);
    }
  }
}
