// RMSNorm. A block holds whole rows and reads them once; a row too long for that is read again from the L2 cache.
#include "tiles.cuh"

constexpr int STEP_COUNT = (WIDTH + COLUMNS - 1) / COLUMNS;

template <class Values>
__tile__ Values with_parameters(Values normalized, WEIGHT* weight, BIAS* bias, int step, float offset) {
  auto column = across<COLUMNS>(step);
  if constexpr (HAS_WEIGHT) normalized = normalized * (gather(aligned(weight) + column, column < WIDTH) + offset);
  if constexpr (HAS_BIAS) normalized = normalized + gather(aligned(bias) + column, column < WIDTH);
  return normalized;
}

KERNEL rms_norm(Element* __restrict__ x, WEIGHT* __restrict__ weight, BIAS* __restrict__ bias,
                Element* __restrict__ out, int rows, int stride, float eps, float offset) {
  auto row = down<ROWS>(block());
  auto sources = aligned(x) + wide(row) * i64(whole(stride)), targets = aligned(out) + wide(row) * i64(WIDTH);
  if constexpr (STEP_COUNT == 1) {
    auto column = across<COLUMNS>(0);
    auto inside = (row < rows) & (column < WIDTH);
    auto values = gather(sources + column, inside);
    auto scale = ct::rsqrt(ct::sum<1>(values * values) * (1.0f / WIDTH) + eps);
    scatter(targets + column, with_parameters(values * scale, weight, bias, 0, offset), inside);
  } else {
    auto squares = filled<ROWS, COLUMNS>(0);
    for (int step : ct::irange(0, STEP_COUNT)) {
      auto column = across<COLUMNS>(step);
      auto values = gather(sources + column, (row < rows) & (column < WIDTH));
      squares = squares + values * values;
    }
    auto scale = ct::rsqrt(ct::sum<1>(squares) * (1.0f / WIDTH) + eps);
    for (int step : ct::irange(0, STEP_COUNT)) {
      auto column = across<COLUMNS>(step);
      auto inside = (row < rows) & (column < WIDTH);
      auto normalized = gather(sources + column, inside) * scale;
      scatter(targets + column, with_parameters(normalized, weight, bias, step, offset), inside);
    }
  }
}
