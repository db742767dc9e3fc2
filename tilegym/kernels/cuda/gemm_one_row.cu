// Products of one row with up to three weights of DEPTH columns, as in decoding one sequence. See `row_stream.cuh`.
#include "activation.cuh"
#include "row_stream.cuh"

constexpr int SIDES = 1 + GATED;  // with a gate, its rows and up's alternate

// `out = ACTIVATION(weight @ x + bias) * (up_weight @ x) + residual`
struct Product {
  const Bits *weight, *up_weight, *bias, *residual;
  Bits* out;
  i64 first;  // how many results the products before it have
};

struct Products {
  Product each[PRODUCTS];

  DEVICE Product owner_of(int result) const {
    Product owner = each[0];
#pragma unroll
    for (int i = 1; i < PRODUCTS; ++i)
      if (result >= int(each[i].first)) owner = each[i];
    return owner;
  }
};

extern "C" __global__ void __launch_bounds__(WARPS * 32)
    project_row(const __grid_constant__ Products products, const Bits* x, const Bits* gains, float eps, float offset,
                int results, int stages) {
  __shared__ float squares[TEAM];
  const Share share(results);
  const int column = own_warp() % TEAM * WIDTH, width = min(WIDTH, DEPTH - column);
  Piece own_gains, own_x;
  if (NORMED) own_gains.load(gains + column, width);

  const auto locate = [&](u32 row) {
    const int result = share.first + row / SIDES;
    const Product of = products.owner_of(result);
    return (row % SIDES ? of.up_weight : of.weight) + column + i64{result - int(of.first)} * DEPTH;
  };
  RowStream rows(locate, share.count * SIDES, width, stages);
  const bool has_result = threadIdx.x < share.count;
  const Product own = products.owner_of(share.first + threadIdx.x);
  const int index = share.first + threadIdx.x - int(own.first);
  const Bits bias = has_result && own.bias ? own.bias[index] : 0;
  rows.start();

  await_inputs();
  own_x.load(x + column, width);
  const Bits residual = has_result && own.residual ? own.residual[index] : 0;
  float factor = 1;
  if (NORMED) {
    const float sum = own_x.apply_gains(own_gains, offset, factor);
    if (warp() < TEAM && lane() == 0) squares[warp()] = sum;
  }
  rows.multiply(own_x, factor);

  if (!has_result) return;
  const float scale = NORMED ? rsqrtf(team_sum(squares) * (1.0f / DEPTH) + eps) : 1;
  const float* parts = rows.parts + threadIdx.x * SIDES * TEAM;
  float result = ACTIVATION(team_sum(parts) * scale + widen(bias));
  if (GATED) result *= team_sum(parts + TEAM) * scale;
  own.out[index] = narrow(result + widen(residual));
}
