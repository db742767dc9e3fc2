// The inner loop of attention, which prefill and decode share: a tile of query rows against a run of key tiles.
#pragma once

#include "tiles.cuh"

// Query i sees the keys from i + low to i + high. Without WINDOWED, `low` is not read.
struct Band {
  int keys, low, high;

  template <class Queries> __tile__ auto start(Queries query) const {
    if constexpr (WINDOWED) return ct::min(ct::max(query + low, 0), keys);
    else return 0;
  }
  template <class Queries> __tile__ auto stop(Queries query) const { return ct::min(ct::max(query + high + 1, 0), keys); }
};

// The key tiles that a block visits, `[first, stop)`. Every row sees the full ones whole, so they need no mask.
struct KeyTiles {
  int first, first_full, stop_full, stop;
};

// Of the tiles that these queries see, one of `splits` equal runs.
__tile__ inline KeyTiles key_tiles(Band band, int first_query, int last_query, int split, int splits) {
  int lowest = band.start(first_query) / KEYS;
  int count = ct::max(ct::ceildiv(int(band.stop(last_query)), KEYS) - lowest, 0);
  int first = lowest + count * split / splits, stop = lowest + count * (split + 1) / splits;
  int first_full = ct::min(ct::max(ct::ceildiv(int(band.start(last_query)), KEYS), first), stop);
  int stop_full = ct::max(ct::min(band.stop(first_query) / KEYS, stop), first_full);
  return {first, first_full, stop_full, stop};
}

// A score is a product, or with SOFTCAPPED `tanh(product * squeeze)`. `unit` turns it into a power of 2, and is positive.
struct Scoring {
  float squeeze, unit;
};

// Each row keeps a running maximum, sum of weights and weighted sum of values. The last two shrink as the first grows.
struct Sums {
  Tile<float, ROWS, 1> row_max, total;
  Tile<float, ROWS, VALUE_FEATURES> weighted;

  __tile__ auto result() const { return weighted * ct::select(total == 0.0f, filled<ROWS, 1>(0), 1.0f / total); }
  __tile__ auto lse(Scoring scoring) const { return row_max * (scoring.unit / LOG2_E) + ct::log(total); }
};

// One head's keys and values.
template <class Keys, class Values> struct Head {
  Keys keys;
  Values values;
  int batch, index;
};

using Queries = Tile<Element, ROWS, FEATURES>;
using Column = Tile<int, ROWS, 1>;

template <class Kv>
__tile__ Sums add_keys(Sums sums, Queries own, Column query, Kv kv, int step, bool is_partial, Band band, Scoring scoring) {
  auto key_tile = load_from_stack<KEYS, FEATURES>(kv.keys, kv.batch, kv.index, step, 0);
  auto scores = ct::mma(own, ct::transpose(key_tile), filled<ROWS, KEYS>(0));
  if constexpr (SOFTCAPPED && EXACT_TANH) scores = ct::tanh(scores * scoring.squeeze);
  else if constexpr (SOFTCAPPED) scores = ct::tanh(scores * scoring.squeeze, ct::round_approximate_t{});
  if (is_partial) {
    auto key = across<KEYS>(step);
    auto is_seen = key < band.stop(query);
    if constexpr (WINDOWED) is_seen = is_seen && key >= band.start(query);
    scores = ct::select(is_seen, scores, filled<ROWS, KEYS>(NEG_INF));
  }
  auto row_max = ct::max(sums.row_max, ct::reduce_max<1>(scores));
  auto base = ct::select(row_max == NEG_INF, filled<ROWS, 1>(0), row_max);
  auto weights = power_of_2(scores * scoring.unit - base * scoring.unit);
  auto decay = power_of_2((sums.row_max - base) * scoring.unit);
  auto values = load_from_stack<KEYS, VALUE_FEATURES>(kv.values, kv.batch, kv.index, step, 0);
  auto total = sums.total * decay + ct::sum<1>(weights);
  return {row_max, total, ct::mma(ct::element_cast<Element>(weights), values, sums.weighted * decay)};
}

// `query` has each row's number. With PEELS the full tiles get a loop of their own, which suits a long decode.
template <class Kv> __tile__ Sums attend(Queries own, Column query, Kv kv, KeyTiles tiles, Band band, Scoring scoring) {
  Sums sums{filled<ROWS, 1>(NEG_INF), filled<ROWS, 1>(0), filled<ROWS, VALUE_FEATURES>(0)};
  if constexpr (PEELS) {
    int full = tiles.stop_full - tiles.first_full;
    for (int step : ct::irange(tiles.first_full, tiles.stop_full)) {
      sums = add_keys(sums, own, query, kv, step, false, band, scoring);
    }
    for (int partial : ct::irange(tiles.first, tiles.stop - full)) {
      sums = add_keys(sums, own, query, kv, partial < tiles.first_full ? partial : partial + full, true, band, scoring);
    }
  } else {
    for (int step : ct::irange(tiles.first, tiles.stop)) {
      bool is_partial = (WINDOWED && step < tiles.first_full) | (step >= tiles.stop_full);
      sums = add_keys(sums, own, query, kv, step, is_partial, band, scoring);
    }
  }
  return sums;
}
