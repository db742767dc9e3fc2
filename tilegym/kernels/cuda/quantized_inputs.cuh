// What is done to one row of x on its way to the registers: an RMSNorm, and then rounding to float8's values.
// Every block does it for itself, as that is quicker than another launch.
//
// The launcher defines NORMED and the type of the norm's GAINS; ROUNDED, and FP8_GROUP as the terms that share a scale,
// or as 0 if the whole row does.
#pragma once
#include "quantized_product.cuh"

// To the nearest float8 times the scale, for which the group's largest magnitude is float8's largest.
DEVICE void round_to_fp8(float* both, float largest) {
  constexpr float E4M3_MAX = 448, SMALLEST_SCALE = 0x1p-126f;
  const float scale = fmaxf(largest * (1 / E4M3_MAX), SMALLEST_SCALE), inverse = __frcp_rn(scale);
  u16 codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(codes) : "f"(both[0] * inverse), "f"(both[1] * inverse));
  Element::unpack(e4m3_codes::pair(codes, 0, 0, nullptr), both);
  both[0] *= scale, both[1] *= scale;
}

class Inputs {
  static constexpr int TERMS = 2 * WORD_PAIRS, OWN_WORDS = (PIECES + 7) / 8;  // a lane takes every 32nd of its warp's
  static constexpr bool HAS_ONE_SCALE = ROUNDED && !FP8_GROUP, SEES_THE_ROW = NORMED || HAS_ONE_SCALE;
  static constexpr int WORDS = OWN_WORDS * (SEES_THE_ROW ? CLUSTER : 1);          // that a lane reads
  static constexpr int GAINED_WORDS = OWN_WORDS * (HAS_ONE_SCALE ? CLUSTER : 1);  // those whose size counts
  struct alignas(Terms) Gains {
    GAINS::Bits each[TERMS];
  } gains[NORMED ? GAINED_WORDS : 1];

  // Where a lane's i-th word lies: among which block's columns, starting with its own, and where among its warp's.
  static DEVICE int rank_of(int i) { return (cluster_rank() + i / OWN_WORDS) % CLUSTER; }
  static DEVICE int word_of(int i) { return i % OWN_WORDS * 32 + lane(); }

 public:
  DEVICE Inputs(const void* weight, int pieces) {
#pragma unroll
    for (int i = 0; i < NORMED * GAINED_WORDS; ++i) {
      const int word = 4 * Multiplier::first_piece(rank_of(i)) + word_of(i);
      gains[i] = static_cast<const Gains*>(weight)[min(word, 4 * pieces - 1)];
    }
  }

  DEVICE void load_x(Multiplier& multiplier, const Terms* x, int pieces, float eps, float offset) const {
    __shared__ float2 of_warps[WARPS];
    __shared__ Terms prepared[WARPS][4 * PIECES];
    float squares = 0, largest[GAINED_WORDS] = {}, of_row = 0, values[WORDS][TERMS];
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      const Terms terms = load_terms(x, pieces, word_of(i), rank_of(i));
#pragma unroll
      for (int j = 0; j < WORD_PAIRS; ++j) Element::unpack(terms.pairs[j], values[i] + 2 * j);
#pragma unroll
      for (int j = 0; j < TERMS; ++j) squares += values[i][j] * values[i][j];
    }
#pragma unroll
    for (int i = 0; i < GAINED_WORDS; ++i) {
#pragma unroll
      for (int j = 0; j < TERMS; ++j) {
        if constexpr (NORMED) values[i][j] *= GAINS::widen(gains[i].each[j]) + offset;
        largest[i] = fmaxf(largest[i], fabsf(values[i][j]));
      }
      of_row = fmaxf(of_row, largest[i]);
      if constexpr (FP8_GROUP > 0) largest[i] = max_across<FP8_GROUP / TERMS>(largest[i]);
    }
    if constexpr (SEES_THE_ROW) {
      of_warps[warp()] = {NORMED ? sum_across<32>(squares) : 0, HAS_ONE_SCALE ? max_across<32>(of_row) : 0};
      __syncthreads();
      squares = 0;
#pragma unroll
      for (int i = 0; i < WARPS; ++i) squares += of_warps[i].x, of_row = fmaxf(of_row, of_warps[i].y);
    }
    const float factor = NORMED ? rsqrtf(__fdividef(squares, 4 * TERMS * pieces) + eps) : 1;
#pragma unroll
    for (int i = 0; i < OWN_WORDS; ++i) {
      Terms terms;
#pragma unroll
      for (int j = 0; j < WORD_PAIRS; ++j) {
        float both[2] = {values[i][2 * j] * factor, values[i][2 * j + 1] * factor};
        if constexpr (ROUNDED) round_to_fp8(both, (HAS_ONE_SCALE ? of_row : largest[i]) * factor);
        terms.pairs[j] = Element::pack(both);
      }
      prepared[warp()][word_of(i)] = terms;
    }
    __syncwarp();
    multiplier.load_x(1, [&](int, int word) { return prepared[warp()][word]; });
  }
};
