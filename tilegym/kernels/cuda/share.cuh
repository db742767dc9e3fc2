// This block's even share of the results.
#pragma once
#include "numbers.cuh"

struct Share {
  int first, count;

  DEVICE Share(u32 total) {
    const int each = total / gridDim.x, more = total % gridDim.x, block = blockIdx.x;
    first = block * each + min(block, more), count = each + (block < more);
  }
};
