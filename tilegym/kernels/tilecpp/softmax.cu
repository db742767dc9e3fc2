// Softmax along rows. A RESIDENT row stays in registers; a longer one is streamed twice, the second time backwards.
// Each run of neighbours is weighed against its own maximum, so the exponentials need not wait for the row's.
#include "tiles.cuh"

constexpr int RUN = 8, RUNS = COLUMNS / RUN;

KERNEL softmax(Element* __restrict__ x, Element* __restrict__ out, int rows, int width, int stride) {
  x = aligned(x), out = aligned(out), width = whole(width), stride = whole(stride);
  auto row = down<ROWS>(block());
  auto sources = x + wide(row) * i64(stride), targets = out + wide(row) * i64(width);
  auto maxima = filled<ROWS, RUNS, 1>(LOWEST), totals = filled<ROWS, RUNS, 1>(0);
  auto padding = ct::element_cast<Element>(filled<ROWS, COLUMNS>(NEG_INF)), loaded = padding;
#if RESIDENT
  constexpr int step = 0;
#else
  int steps = ct::ceildiv(width, COLUMNS);
  for (int step : ct::irange(0, steps)) {
#endif
    auto column = across<COLUMNS>(step);
    auto inside = (row < rows) & (column < width);
    loaded = ct::load_masked(sources + column, inside, padding);
    auto runs = ct::reshape(ct::element_cast<float>(loaded), ct::shape<ROWS, RUNS, RUN>{});
    auto new_maxima = ct::max(maxima, ct::reduce_max<2>(runs));
    auto weights = power_of_2((runs - new_maxima) * LOG2_E);
#if RESIDENT
    totals = ct::sum<2>(weights), maxima = new_maxima;
#else
    totals = totals * power_of_2((maxima - new_maxima) * LOG2_E) + ct::sum<2>(weights), maxima = new_maxima;
  }
#endif
  auto row_max = ct::reduce_max<1>(maxima);
  auto corrections = power_of_2((maxima - row_max) * LOG2_E);
  auto share = reciprocal(ct::sum<1>(totals * corrections));
#if RESIDENT
  scatter(targets + column, ct::reshape(weights * (corrections * share), ct::shape<ROWS, COLUMNS>{}), inside);
#else
  auto top = ct::reshape(row_max, ct::shape<ROWS, 1>{}), factor = ct::reshape(share, ct::shape<ROWS, 1>{});
  // The last tile is still held. The others are loaded a step ahead, or each 16 bytes would be awaited in turn.
  constexpr bool LOADS_AHEAD = sizeof(Element) == 2;  // fp32 would spill
  for (int step : ct::irange(0, steps)) {
    auto column = across<COLUMNS>(steps - 1 - step);
    auto inside = (row < rows) & (column < width);
    auto values = LOADS_AHEAD ? ct::element_cast<float>(loaded) : gather(sources + column, inside);
    if constexpr (LOADS_AHEAD) loaded = ct::load_masked(sources + (column - COLUMNS), (row < rows) & (step < steps - 1));
    scatter(targets + column, power_of_2((values - top) * LOG2_E) * factor, inside);
  }
#endif
}
