// Up to three weights of DEPTH columns that multiply the same rows, taken as one tall weight.
#pragma once
#include "activation.cuh"
#include "runs.cuh"

constexpr int SIDES = 1 + GATED;  // with a gate, its rows and up's alternate

// `out = ACTIVATION(x @ weight.T + bias) * (x @ up_weight.T) + residual`
struct Product {
  const Bits *weight, *up_weight, *bias, *residual;
  Bits* out;
  i64 first, count;  // how many results the products before it have for a row of x, and how many it has
};

struct Products {
  Product each[PRODUCTS];

  DEVICE Product owner_of(int result) const {
    Product owner = each[0];
#pragma unroll
    for (int i = 1; i < PRODUCTS; ++i)
      if (result >= int(each[i].first)) owner = each[i];
    return owner;
  }

  // Rows are counted from that of the `first` result.
  DEVICE const Bits* weights_in(int first, u32 row) const {
    const int result = first + row / SIDES;
    const Product of = owner_of(result);
    return (row % SIDES ? of.up_weight : of.weight) + i64{result - int(of.first)} * DEPTH;
  }
};
