// The element types, and arithmetic that all kernels share. The launcher defines ELEMENT as bf16, f16 or f32.
#pragma once

#define DEVICE __device__ __forceinline__
#define QUOTED(text) #text
#define NAME_OF(macro) QUOTED(macro)

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;
constexpr float LOWEST = -3.4028234663852886e38f;  // a finite maximum to start from, so that -inf weighs 0 and not NaN
constexpr u32 WHOLE_WARP = 0xffffffff;

// Each type converts between floats and a 32-bit word of its own elements, and widens one alone. The names are PTX's.
struct bf16 {
  using Bits = u16;
  static constexpr int PER_WORD = 2, FRACTION_BITS = 7;
  static DEVICE float widen(u32 bits) { return __uint_as_float(bits << 16); }
  static DEVICE void unpack(u32 word, float* values) {
    values[0] = __uint_as_float(word << 16);
    values[1] = __uint_as_float(word & 0xffff0000);
  }
  static DEVICE u32 pack(const float* values) {
    u32 word;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(values[0]), "f"(values[1]));
    return word;
  }
};

struct f16 {
  using Bits = u16;
  static constexpr int PER_WORD = 2, FRACTION_BITS = 10;
  static DEVICE float widen(u32 bits) {
    float values[2];
    unpack(bits, values);
    return values[0];
  }
  static DEVICE void unpack(u32 word, float* values) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(values[0]), "=f"(values[1])
        : "r"(word));
  }
  static DEVICE u32 pack(const float* values) {
    u32 word;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(values[0]), "f"(values[1]));
    return word;
  }
};

struct f32 {
  using Bits = u32;
  static constexpr int PER_WORD = 1;
  static DEVICE float widen(u32 bits) { return __uint_as_float(bits); }
  static DEVICE void unpack(u32 word, float* values) { values[0] = __uint_as_float(word); }
  static DEVICE u32 pack(const float* values) { return __float_as_uint(values[0]); }
};

// Only an exponent, as MXFP4's scales are. The least is a subnormal in fp32.
struct ue8m0 {
  using Bits = u8;
  static DEVICE float widen(u32 bits) { return __uint_as_float(max(bits << 23, 1u << 22)); }
};

using Element = ELEMENT;

DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }
DEVICE float not_a_number() { return __uint_as_float(0x7fffffff); }

// One instruction. exp2f spends three more on results too small to matter in a softmax.
DEVICE float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// Over each run of LANES neighbouring threads; all of them get the answer.
template <int LANES>
DEVICE float max_across(float x) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) x = fmaxf(x, __shfl_xor_sync(WHOLE_WARP, x, distance));
  return x;
}

template <int LANES>
DEVICE float sum_across(float x) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) x += __shfl_xor_sync(WHOLE_WARP, x, distance);
  return x;
}
