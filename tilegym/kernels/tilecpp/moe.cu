// The experts' products, on rows that are sorted so that each tile has one expert. GATED is gate, up and SiLU.
#include "tiles.cuh"

// The tensor cores take 64 rows at a time, so with fewer the weights go on that side.
constexpr bool SWAPPED = TILE_M < 64;

template <class Inputs, class Weights, class Sums> __tile__ Sums add_product(Inputs inputs, Weights weights, Sums sums) {
  if constexpr (SWAPPED) return ct::mma(weights, ct::transpose(inputs), sums);
  else return ct::mma(inputs, ct::transpose(weights), sums);
}

template <bool Swapped, class Sums> __tile__ auto as_rows(Sums sums) {
  if constexpr (Swapped) return ct::transpose(ct::element_cast<Element>(sums));
  else return ct::element_cast<Element>(sums);
}

KERNEL moe_gemm(Element* __restrict__ x, STRIDED(w), int* __restrict__ used_tiles, int* __restrict__ tile_experts,
                Element* __restrict__ out, int experts, int m, int n, int k) {
  auto rows = matrix_tiles<TILE_M, TILE_K>(x, m, k, k);
  auto weights = stack_tiles<TILE_N, TILE_K>(w, experts, GATED ? 2 : 1, n, k, STEPS(w));
  auto results = matrix_tiles<TILE_M, TILE_N>(out, m, n, n);
  int columns = ct::ceildiv(n, TILE_N);
  for (int index : ct::irange(block(), *used_tiles * columns, int(ct::num_blocks().x))) {
    int row = index / columns, column = index % columns, expert = tile_experts[row];
    auto product = filled<SWAPPED ? TILE_N : TILE_M, SWAPPED ? TILE_M : TILE_N>(0), up = product;
    for (int step : ct::irange(0, ct::ceildiv(k, TILE_K))) {
      Tile<Element, TILE_M, TILE_K> inputs;
      AHEAD inputs = rows.load_masked(row, step);
      auto first = load_from_stack<TILE_N, TILE_K>(weights, expert, 0, column, step);
      if constexpr (GATED) up = add_product(inputs, load_from_stack<TILE_N, TILE_K>(weights, expert, 1, column, step), up);
      product = add_product(inputs, first, product);
    }
    if constexpr (GATED) product = product * reciprocal(1.0f + power_of_2(product * -LOG2_E)) * up;
    results.store_masked(as_rows<SWAPPED>(product), row, column);
  }
}
