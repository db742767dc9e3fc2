// A run: 8 neighbouring 16-bit Elements, which a thread loads or stores at once.
#pragma once
#include "numbers.cuh"

using Bits = Element::Bits;

DEVICE float widen(Bits bits) { return Element::widen(bits); }

DEVICE Bits narrow(float x) {
  const float both[2] = {x, x};
  return Element::pack(both);
}

struct Run {
  u32 words[4];

  static DEVICE Run at(const Bits* from) {
    const uint4 all = *reinterpret_cast<const uint4*>(from);
    return {all.x, all.y, all.z, all.w};
  }
  DEVICE void store(Bits* to) const { *reinterpret_cast<uint4*>(to) = {words[0], words[1], words[2], words[3]}; }
};

struct WideRun {
  float values[8];

  WideRun() = default;
  DEVICE WideRun(Run run) {
#pragma unroll
    for (int i = 0; i < 4; ++i) Element::unpack(run.words[i], values + 2 * i);
  }
  DEVICE WideRun times(float factor) const {
    WideRun product;
#pragma unroll
    for (int i = 0; i < 8; ++i) product.values[i] = values[i] * factor;
    return product;
  }
  DEVICE Run narrowed() const {
    return {Element::pack(values), Element::pack(values + 2), Element::pack(values + 4), Element::pack(values + 6)};
  }

  // Multiplies by an RMSNorm's gains, and returns the sum of squares from before.
  DEVICE float apply_gains(WideRun gains, float offset) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) squares += values[i] * values[i], values[i] *= gains.values[i] + offset;
    return squares;
  }
};
