// Products of one row with up to three weights of DEPTH columns, as in decoding one sequence. See `row_stream.cuh`.
#include "products.cuh"
#include "row_stream.cuh"

extern "C" __global__ void __launch_bounds__(WARPS * 32)
    project_row(const __grid_constant__ Products products, const Bits* x, const Bits* gains, float eps, float offset,
                int results, int stages) {
  __shared__ float squares[TEAM];
  const Share share(results);
  const int column = own_warp() % TEAM * WIDTH, width = min(WIDTH, DEPTH - column);
  Piece own_gains, own_x;
  if (NORMED) own_gains.load(gains + column, width);

  const auto locate = [&](u32 row) { return products.weights_in(share.first, row) + column; };
  RowStream rows(locate, share.count * SIDES, width, stages);
  const bool has_result = threadIdx.x < share.count;  // in the end each thread makes one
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
