// A [B,H,S,D] tensor that threads read and write themselves, 16 bytes at a time, where no shared memory is left for
// the copy engine or none is needed.
#pragma once
#include "copies.cuh"

struct Heads {
  u16* data;
  i64 heads, tokens, features;
  i64 batch_stride, head_stride, token_stride;

  DEVICE bool has(Corner at) const { return at.token < tokens && at.feature < features; }
  DEVICE uint4& operator[](Corner at) const {
    u16* row = data + at.batch * batch_stride + at.head * head_stride + at.token * token_stride;
    return *reinterpret_cast<uint4*>(row + at.feature);
  }

  // Stores a warp's 16 rows, from the order of wgmma.cuh. Four words are parts of four chunks, which the same four
  // threads share. They transpose those, and so each has a whole chunk.
  template <int N>
  DEVICE void store(const u32 (&words)[N], Corner first) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      u32 chunk[4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
#pragma unroll
      for (int bit = 1; bit <= 2; ++bit) {
#pragma unroll
        for (int low = 0; low < 4; ++low) {
          if (low & bit) continue;
          const u32 traded = __shfl_xor_sync(WHOLE_WARP, lane & bit ? chunk[low] : chunk[low + bit], bit);
          chunk[low] = lane & bit ? traded : chunk[low];
          chunk[low + bit] = lane & bit ? chunk[low + bit] : traded;
        }
      }
      const Corner at{first.batch, first.head, first.token + lane / 4 + lane % 2 * 8, 4 * i + lane % 4 / 2 * 8};
      if (has(at)) (*this)[at] = {chunk[0], chunk[1], chunk[2], chunk[3]};
      __syncwarp();
    }
  }
};
