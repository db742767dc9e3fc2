// RoPE for q and k in one launch. A row is one head of one token, and heads vary fastest.
// Each pair's two halves are gathered into tiles of their own, so the rotation needs no shuffling.
#include "tiles.cuh"

template <int Heads>
__tile__ void rotate(int index, int tokens, STRIDED(x), STRIDED(out), TABLE* cos, TABLE* sin, int table_step0,
                     int table_step1) {
  int blocks = ct::ceildiv(tokens * Heads, ROWS);
  i64 batch = index / blocks;
  auto row = down<ROWS>(index % blocks);
  auto token = wide(row / Heads), head = wide(row % Heads);
  auto sources = aligned(x) + (batch * whole(x_step0) + head * i64(whole(x_step1)) + token * i64(whole(x_step2)));
  auto targets =
      aligned(out) + (batch * whole(out_step0) + head * i64(whole(out_step1)) + token * i64(whole(out_step2)));
  auto pair = across<COLUMNS>(0);
  auto first = INTERLEAVED ? 2 * pair : pair, second = INTERLEAVED ? 2 * pair + 1 : pair + PAIRS;
  auto is_row = row < tokens * Heads;
  auto rotates = is_row & (pair < PAIRS);
  auto angle = batch * whole(table_step0) + token * i64(whole(table_step1)) + wide(pair);

  auto a = gather(sources + first, rotates), b = gather(sources + second, rotates);
  auto c = gather(aligned(cos) + angle, rotates), s = gather(aligned(sin) + angle, rotates);
  scatter(targets + first, a * c - b * s, rotates);
  scatter(targets + second, b * c + a * s, rotates);
  for (int start : ct::irange(2 * PAIRS, FEATURES, COLUMNS)) {
    auto feature = start + pair;
    auto inside = is_row & (feature < FEATURES);
    ct::store_masked(targets + feature, ct::load_masked(sources + feature, inside), inside);
  }
}

KERNEL rope(STRIDED(q), STRIDED(k), STRIDED(q_out), STRIDED(k_out), TABLE* cos, TABLE* sin, int table_step0,
            int table_step1, int tokens, int q_blocks) {
  if (block() < q_blocks) {
    rotate<Q_HEADS>(block(), tokens, q, STEPS(q), q_out, STEPS(q_out), cos, sin, table_step0, table_step1);
  } else {
    rotate<K_HEADS>(block() - q_blocks, tokens, k, STEPS(k), k_out, STEPS(k_out), cos, sin, table_step0, table_step1);
  }
}
