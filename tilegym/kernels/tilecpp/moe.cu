// The experts' products, on rows that are sorted so that each tile has one expert. GATED is gate, up and SiLU.
#include "tiles.cuh"

// The tensor cores take 64 rows at a time, so with fewer the weights go on that side.
constexpr bool SWAPPED = TILE_M < 64;

// Gate and up are the halves of one product, as a wider instruction reads the inputs half as often.
constexpr int PARTS = GATED ? 2 : 1, WIDTH = PARTS * TILE_N;

template <class Inputs, class Weights, class Sums> __tile__ Sums add_product(Inputs inputs, Weights weights, Sums sums) {
  if constexpr (SWAPPED) return ct::mma(weights, ct::transpose(inputs), sums);
  else return ct::mma(inputs, ct::transpose(weights), sums);
}

template <class Sums> __tile__ auto as_rows(Sums sums) {
  if constexpr (SWAPPED) return ct::transpose(sums);
  else return sums;
}

template <class Sums> __tile__ auto activated(Sums sums) {
  if constexpr (GATED) {
    ct::shape<TILE_M, TILE_N> half;
    auto gate = ct::extract(sums, half, 0, 0), up = ct::extract(sums, half, 0, 1);
    return gate * reciprocal(1.0f + power_of_2(gate * -LOG2_E)) * up;
  } else {
    return sums;
  }
}

KERNEL moe_gemm(Element* __restrict__ x, STRIDED(w), int* __restrict__ used_tiles, int* __restrict__ tile_experts,
                Element* __restrict__ out, int experts, int m, int n, int k) {
  auto rows = matrix_tiles<TILE_M, TILE_K>(x, m, k, k);
  auto weights = stack_tiles<TILE_N, TILE_K, PARTS>(w, experts, PARTS, n, k, STEPS(w));
  auto results = matrix_tiles<TILE_M, TILE_N>(out, m, n, n);
  int columns = ct::ceildiv(n, TILE_N);
  for (int index : ct::irange(block(), *used_tiles * columns, int(ct::num_blocks().x))) {
    int row = index / columns, column = index % columns, expert = tile_experts[row];
    auto product = filled<SWAPPED ? WIDTH : TILE_M, SWAPPED ? TILE_M : WIDTH>(0);
    for (int step : ct::irange(0, ct::ceildiv(k, TILE_K))) {
      Tile<Element, TILE_M, TILE_K> inputs;
      AHEAD inputs = rows.load_masked(row, step);
      product = add_product(inputs, load_from_stack<WIDTH, TILE_K>(weights, expert, 0, column, step), product);
    }
    results.store_masked(ct::element_cast<Element>(activated(as_rows(product))), row, column);
  }
}
