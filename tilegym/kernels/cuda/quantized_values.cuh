// From a word of codes to the Elements that they stand for, scale included, in the weight's own order. Each is rounded
// once, as `dequantize` rounds it. The products of few rows scale their sums instead, and so need none of this.
#pragma once
#include "quantized_formats.cuh"

// Each nibble of the selector's lower half picks one of 8 bytes, or with its top bit set fills a byte with that one's
// sign. `__byte_perm` would spend an instruction on clearing that bit.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector) {
  u32 picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selector));
  return picked;
}

template <class Type>
constexpr bool IS_ELEMENT = false;
template <>
constexpr bool IS_ELEMENT<Element> = true;

// The values of a block of the weight, in any format whose codes are numbers.
template <class Codes>
struct BlockValues {
  float scale;
  u32 origin;

  DEVICE BlockValues(float scale, u32 zero, const float (&)[16]) : scale(scale), origin(Codes::origin(zero)) {}

  // A scale that is an Element multiplies both of a pair at once. fp16 has no range to spare for the UNIT.
  DEVICE u32 scaled(u32 pair) const {
    constexpr u32 MINUS_ZEROS = 0x80008000;
    if constexpr (!IS_ELEMENT<SCALE>) {
      float both[2];
      Element::unpack(pair, both);
      both[0] *= scale * Codes::UNIT, both[1] *= scale * Codes::UNIT;
      return Element::pack(both);
    } else if constexpr (IS_ELEMENT<f16> && Codes::UNIT > 1) {
      return multiply_add_pairs(multiply_add_pairs(pair, twice(Codes::UNIT), MINUS_ZEROS), twice(scale), MINUS_ZEROS);
    } else {
      return multiply_add_pairs(pair, twice(scale * Codes::UNIT), MINUS_ZEROS);
    }
  }

  DEVICE void unpack(u32 word, u32* pairs) const {
    u32 found[WORD_PAIRS];
#pragma unroll
    for (int j = 0; j < WORD_PAIRS; ++j) found[j] = scaled(Codes::pair(word, j, origin, nullptr));
#pragma unroll
    for (int j = 0; j < WORD_PAIRS; ++j)
      pairs[j] = Codes::STAGGERED ? pick_bytes(found[j % 2 * 2], found[j % 2 * 2 + 1], j < 2 ? 0x5410 : 0x7632) : found[j];
  }
};

// With a codebook, a block has only 16 values. They are scaled and rounded first, and kept in 8 registers, where one
// instruction looks up a byte for each of four codes. A table in shared memory would compete with the tensor cores.
template <>
struct BlockValues<codebook4_codes> {
  u32 bytes[2][4];  // the values' lower and upper ones

  DEVICE BlockValues(float scale, u32, const float (&codebook)[16]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* four = codebook + 4 * i;
      const float scaled[4] = {four[0] * scale, four[1] * scale, four[2] * scale, four[3] * scale};
      const u32 first = Element::pack(scaled), second = Element::pack(scaled + 2);
      bytes[0][i] = pick_bytes(first, second, 0x6420);
      bytes[1][i] = pick_bytes(first, second, 0x7531);
    }
  }

  // A code's lower three bits look in both halves of the table, and its top bit chooses between the two.
  DEVICE void unpack(u32 word, u32* pairs) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 places = (word & 0x77777777) >> 16 * half;
      const u32 is_high = pick_bytes(word << 4, word, half ? 0xfbea : 0xd9c8);
      u32 found[2];
#pragma unroll
      for (int i = 0; i < 2; ++i)
        found[i] = pick_bytes(bytes[i][0], bytes[i][1], places) & ~is_high |
                   pick_bytes(bytes[i][2], bytes[i][3], places) & is_high;
      pairs[2 * half] = pick_bytes(found[0], found[1], 0x4051);  // a byte's first code is its upper nibble
      pairs[2 * half + 1] = pick_bytes(found[0], found[1], 0x6273);
    }
  }
};
