// How each format turns a word of codes into pairs of Elements, before their scale. The launcher defines FORMAT as one
// of these structs.
//
// A sum does not care about the order of its terms, so a format gives them in the order that is cheapest for it:
// pair j is codes (j, j + 4) if it is STAGGERED, and else (2j, 2j + 1).
#pragma once
#include "pairs.cuh"

// Some give their values too small by a power of 2, which the scale makes up for: a value is UNIT times what they give.
template <int CODE_BITS, bool IS_STAGGERED = false, int VALUE_UNIT = 1, class ZerosElement = u32>
struct Codes {
  static constexpr int BITS = CODE_BITS, UNIT = VALUE_UNIT;
  static constexpr bool STAGGERED = IS_STAGGERED, HAS_TABLE = false;
  static constexpr u32 USUAL_ZERO = 0;
  using Zeros = ZerosElement;

  // What `pair` wants to know of a zero point, which is the same for many words.
  static DEVICE u32 origin(u32) { return 0; }
};

// An integer below 256, taken as an Element's bits, is that many times the least subnormal. So it needs no conversion:
// one multiply-add brings it into the normal range and takes off the zero point, exactly.
template <int BITS, class Zeros = u32>
struct Integers : Codes<BITS, BITS == 4, 1 << FRACTION_BITS - 1, Zeros> {
  static DEVICE u32 origin(u32 zero) { return less_origin(zero * 0x10001, 0, 0) ^ 0x80008000; }
  static DEVICE u32 less_origin(u32 integers, int lowest_bit, u32 origin) {
    return multiply_add_pairs(integers, power_of_2_pair(EXPONENT_BIAS - lowest_bit), origin);
  }
};

// Codes j and j + 4, in the halves of a word. For an odd j they are left 4 bits up, which saves a shift.
DEVICE u32 nibbles(u32 word, int j) { return (word >> j / 2 * 8) & (0x000f000f << j % 2 * 4); }

struct uint4_codes : Integers<4> {
  static constexpr u32 USUAL_ZERO = 8;
  static DEVICE u32 pair(u32 word, int j, u32 origin, const u32*) {
    return less_origin(nibbles(word, j), j % 2 * 4, origin);
  }
};

struct uint8_codes : Integers<8> {
  static constexpr u32 USUAL_ZERO = 128;
  static DEVICE u32 pair(u32 word, int j, u32 origin, const u32*) {
    return less_origin(__byte_perm(word, 0, j ? 0x4342 : 0x4140), 0, origin);
  }
};

struct int8_codes : Integers<8, u8> {
  static DEVICE u32 origin(u32 zero) { return uint8_codes::origin(zero ^ 0x80); }
  static DEVICE u32 pair(u32 word, int j, u32 origin, const u32*) {
    return uint8_codes::pair(word ^ 0x80808080, j, origin, nullptr);
  }
};

struct mxfp4_codes : Codes<4, true> {
  // E2M1 fits an Element's lowest exponent bits and highest fraction bit. There it is too small by a constant, even if
  // it is subnormal.
  static DEVICE u32 pair(u32 word, int j, u32, const u32*) {
    constexpr int PLACE = FRACTION_BITS - 1;
    const u32 codes = nibbles(word, j), to_size = PLACE - j % 2 * 4, to_sign = 12 - j % 2 * 4;
    // Where the two copies do not overlap, one multiplication makes both.
    const u32 copies = PLACE <= 8 ? codes * ((1 << to_size) + (1 << to_sign)) : codes << to_size | codes << to_sign;
    const u32 tiny = copies & (0x8000 | 7 << PLACE) * 0x10001u;
    return multiply_add_pairs(tiny, power_of_2_pair(EXPONENT_BIAS - 1), 0);
  }
};

struct codebook4_codes : Codes<4> {
  static constexpr bool HAS_TABLE = true;

  // A byte looks up both of its values at once. Each lane has a column of the table, so no two meet in a bank.
  static DEVICE u32 pair(u32 word, int j, u32, const u32* table) {
    const u32 place = __byte_perm(word, 0, 0x4440 + j) * 128 + lane() * 4;
    return *reinterpret_cast<const u32*>(reinterpret_cast<const char*>(table) + place);
  }
};

// With half as many codes to a byte, there is time to go through fp32.
struct e4m3_codes : Codes<8> {
  static DEVICE u32 pair(u32 word, int j, u32, const u32*) {
    u32 halves;
    float both[2];
    u16 two_codes[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(two_codes[0]), "=h"(two_codes[1]) : "r"(word));
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(two_codes[j]));
    f16::unpack(halves, both);
    return FRACTION_BITS == f16::FRACTION_BITS ? halves : Element::pack(both);
  }
};

using Format = FORMAT;
constexpr int WORD_PAIRS = 16 / Format::BITS;

// The elements of x that meet one word of codes.
struct alignas(4 * WORD_PAIRS) Terms {
  u32 pairs[WORD_PAIRS];

  DEVICE Terms in_the_formats_order() const {
    Terms ordered = *this;
    if constexpr (Format::STAGGERED)
#pragma unroll
      for (int j = 0; j < WORD_PAIRS; ++j)
        ordered.pairs[j] = __byte_perm(pairs[j / 2], pairs[j / 2 + WORD_PAIRS / 2], j % 2 ? 0x7632 : 0x5410);
    return ordered;
  }
};
