// The activations, by the names that the ops give them.
#pragma once
#include "numbers.cuh"

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + fast_exp2(x * -LOG2_E)); }

DEVICE float identity(float x) { return x; }
DEVICE float relu(float x) { return x < 0 ? 0 : x; }  // `fmaxf` would hide a NaN
DEVICE float silu(float x) { return x * sigmoid(x); }
DEVICE float gelu(float x) { return 0.5f * x * erfcf(x * -0.7071067811865476f); }
DEVICE float gelu_tanh(float x) { return x * sigmoid(1.5957691216057308f * x * (1 + 0.044715f * x * x)); }
