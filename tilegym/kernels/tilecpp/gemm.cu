// `a @ b`. Resident blocks walk over the output's tiles, down a band of rows before moving right, so that blocks
// which run together share operands in the L2 cache. Either operand may lie transposed in memory.
#include "tiles.cuh"

constexpr int BAND = 8;

template <int Rows, int Columns, bool Transposed> __tile__ auto tiles_of(Element* data, int rows, int columns, int step) {
  if constexpr (Transposed) return matrix_tiles<Columns, Rows>(data, columns, rows, step);
  else return matrix_tiles<Rows, Columns>(data, rows, columns, step);
}

template <class Values> __tile__ auto rounded(Values values) {
  if constexpr (USES_TF32) return ct::element_cast<__nv_tf32>(values);
  else return values;
}

template <bool Transposed, class View> __tile__ auto load_operand(View view, int row, int column) {
  typename View::view_tile_type loaded;
  AHEAD loaded = view.load_masked(Transposed ? column : row, Transposed ? row : column);
  if constexpr (Transposed) return rounded(ct::transpose(loaded));
  else return rounded(loaded);
}

// Operands that might overlap are loaded one at a time, each awaited. They are only read, so `a` may still be `b`.
KERNEL gemm(Element* __restrict__ a, Element* __restrict__ b, Element* __restrict__ out, int m, int n, int k,
            int a_step, int b_step) {
  auto left = tiles_of<TILE_M, TILE_K, A_TRANSPOSED>(a, m, k, a_step);
  auto right = tiles_of<TILE_K, TILE_N, B_TRANSPOSED>(b, k, n, b_step);
  auto results = matrix_tiles<TILE_M, TILE_N>(out, m, n, n);
  int rows = ct::ceildiv(m, TILE_M), columns = ct::ceildiv(n, TILE_N);
  for (int index : ct::irange(block(), rows * columns, int(ct::num_blocks().x))) {
    int first = index / (BAND * columns) * BAND, within = index % (BAND * columns);
    int height = ct::min(BAND, rows - first), row = first + within % height, column = within / height;
    auto product = filled<TILE_M, TILE_N>(0);
    for (int step : ct::irange(0, ct::ceildiv(k, TILE_K))) {
      auto inputs = load_operand<A_TRANSPOSED>(left, row, step);
      product = ct::mma(inputs, load_operand<B_TRANSPOSED>(right, step, column), product);
    }
    results.store_masked(ct::element_cast<Element>(product), row, column);
  }
}
