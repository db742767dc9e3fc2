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

// The values of a block of the weight, in any format whose codes are numbers.
template <class Codes>
struct BlockValues {
  float scale;
  u32 origin;

  DEVICE BlockValues(float scale, u32 zero, const float (&)[16]) : scale(scale), origin(Codes::origin(zero)) {}

  DEVICE void unpack(u32 word, u32* pairs) const {
    float values[2 * WORD_PAIRS];
#pragma unroll
    for (int j = 0; j < WORD_PAIRS; ++j) {
      float both[2];
      Element::unpack(Codes::pair(word, j, origin, nullptr), both);
#pragma unroll
      for (int i = 0; i < 2; ++i)
        values[Codes::STAGGERED ? j + i * WORD_PAIRS : 2 * j + i] = both[i] * (scale * Codes::UNIT);
    }
#pragma unroll
    for (int j = 0; j < WORD_PAIRS; ++j) pairs[j] = Element::pack(values + 2 * j);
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
